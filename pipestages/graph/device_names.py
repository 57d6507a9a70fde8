"""The parts of a TensorFlow device's name."""

from pipestages.tfcompat import tf


def worker_of(device: str) -> str:
    """The cluster's task that has `device`, or "" for this process."""
    spec = tf.DeviceSpec.from_string(device)
    return "" if spec.job in (None, "localhost") else f"/job:{spec.job}/task:{spec.task or 0}"


def names_a_worker(device: str) -> bool:
    """Whether both the job and the task are given."""
    return bool(worker_of(device)) and tf.DeviceSpec.from_string(device).task is not None


def on_any_worker(device: str) -> str:
    """`device` without its job and task, so that the enclosing scope chooses those."""
    return tf.DeviceSpec.from_string(device).replace(job=None, replica=None, task=None).to_string()


def host_of(device: str) -> str:
    """The CPU beside `device`: queues have no other kernels."""
    spec = tf.DeviceSpec.from_string(device)
    return device if spec.device_type in ("CPU", None) else spec.replace(device_type="CPU", device_index=0).to_string()
