"""The devices, threads and graph rewrites that pipelines want of a session."""

from dataclasses import dataclass
from typing import Sequence, Tuple

from pipestages.base.machine import cores
from pipestages.core.kernels import Kernels
from pipestages.tfcompat import tf


@dataclass(frozen=True)
class SessionNeeds:
    """One pipeline's. `busy` is how many of its micro-batches can be worked on at once."""

    kernels: Kernels
    devices: Tuple[str, ...]
    busy: int
    calls_python: bool
    trains: bool


def configure_session(config: tf.ConfigProto, needs_of_all: Sequence[SessionNeeds], remote: bool) -> tf.ConfigProto:
    """Fill in what `config` leaves open, and return it. A `remote` session connects to a server."""
    config.isolate_session_state |= remote
    if not needs_of_all:
        return config
    devices = [tf.DeviceSpec.from_string(name) for needs in needs_of_all for name in needs.devices]
    cpus = 1 + max((device.device_index or 0 for device in devices if device.device_type == "CPU"), default=0)
    config.device_count["CPU"] = max(cpus, config.device_count["CPU"])
    if any(device.device_type not in ("CPU", None) for device in devices):
        config.allow_soft_placement = True  # some ops have CPU kernels only
        config.gpu_options.allow_growth |= not config.gpu_options.per_process_gpu_memory_fraction
    else:
        _tune_for_cpu(config, needs_of_all)
    config.use_per_session_threads &= not remote  # servers have their own
    return config


def _tune_for_cpu(config: tf.ConfigProto, needs_of_all: Sequence[SessionNeeds]) -> None:
    busy = max(needs.busy for needs in needs_of_all)
    within_kernels = max(needs.kernels.threads or 1 for needs in needs_of_all)
    config.intra_op_parallelism_threads = config.intra_op_parallelism_threads or within_kernels
    # Python may wait while it holds a thread, and then even devices that outnumber the cores need one each.
    threads = busy + 1 if any(needs.calls_python for needs in needs_of_all) else max(min(cores(), busy), 2)
    config.inter_op_parallelism_threads = config.inter_op_parallelism_threads or threads
    config.use_per_session_threads = not config.session_inter_op_thread_pool
    rewrites = config.graph_options.rewrite_options
    if any(needs.trains for needs in needs_of_all):
        # Training keeps most intermediate values, so fused kernels save little, and they repack weights at every call.
        # Without them, and without reordered sums, the rounding does not depend on what is stashed either.
        rewrites.remapping = rewrites.remapping or rewrites.OFF
        rewrites.arithmetic_optimization = rewrites.arithmetic_optimization or rewrites.OFF
