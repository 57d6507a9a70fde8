"""A session that is set up for the pipelines in its graph."""

from typing import Any, Optional, Sequence

from pipestages import cluster
from pipestages.backends import prepare_devices
from pipestages.cluster.server import cores
from pipestages.engine.registry import BuiltPipeline, built_pipelines
from pipestages.engine.residence import PYTHON_OPS
from pipestages.schedule import PipelineSchedule
from pipestages.tfcompat import tf


class Session(tf.Session):
    """A `tf.compat.v1.Session` with the devices and thread pools that suit the graph's pipelines.

    Make it after them. What `config` sets is kept. A plain session gives the same results, perhaps more slowly.
    In a cluster it runs there, and its variables are still its own: no other session of the same servers sees them.
    """

    def __init__(self, target: str = "", graph: Optional[tf.Graph] = None, config: Any = None) -> None:
        graph = graph or tf.get_default_graph()
        joined = None if target else cluster.current()
        target = joined.target if joined else target
        super().__init__(target, graph, session_config(graph, config, remote=bool(target)))
        if not target:  # only now, since a half-made session complains when it is collected
            _refuse_remote_pipelines(graph)
        prepare_devices(graph)

    def set_step(self, step: int) -> None:
        """Make random ops draw as they would after `step` steps. A resumed run needs this; no checkpoint holds it."""
        for built in built_pipelines(self.graph):
            built.step_counter.set(self, step)


def _refuse_remote_pipelines(graph: tf.Graph) -> None:
    remote = [built.placement.used for built in built_pipelines(graph) if built.placement.is_remote]
    if remote:
        raise ValueError(
            f"The pipeline runs on {', '.join(remote[0])}, but this process is in no cluster. Set TF_CONFIG, or give "
            "the session the target of one of the cluster's servers."
        )


def session_config(graph: tf.Graph, base: Optional[tf.ConfigProto] = None, remote: bool = False) -> tf.ConfigProto:
    """`base`, with what it leaves open chosen for the pipelines in `graph`. `remote` is for a session on a server."""
    config = tf.ConfigProto()
    if base is not None:
        config.CopyFrom(base)
    pipelines = built_pipelines(graph)
    remote = remote or any(built.placement.is_remote for built in pipelines)
    config.isolate_session_state |= remote
    if not pipelines:
        return config
    devices = [tf.DeviceSpec.from_string(name) for built in pipelines for name in built.placement.names]
    cpus = 1 + max((device.device_index or 0 for device in devices if device.device_type == "CPU"), default=0)
    config.device_count["CPU"] = max(cpus, config.device_count["CPU"])
    if any(device.device_type not in ("CPU", None) for device in devices):
        config.allow_soft_placement = True  # some ops have CPU kernels only
    else:
        _tune_for_cpu(config, pipelines)
    config.use_per_session_threads &= not remote  # servers have their own
    return config


def _tune_for_cpu(config: tf.ConfigProto, pipelines: Sequence[BuiltPipeline]) -> None:
    # With a core or less for each device, splitting a kernel over threads only adds hand-overs.
    free, busy = cores(), max(map(_busy_devices, pipelines))
    config.intra_op_parallelism_threads = config.intra_op_parallelism_threads or (free if free > busy else 1)
    # Python may wait while it holds a thread, and then even devices that outnumber the cores need one each.
    calls_python = any(op.type in PYTHON_OPS for built in pipelines for op in built.flow.ops)
    threads = busy + 1 if calls_python else max(min(free, busy), 2)
    config.inter_op_parallelism_threads = config.inter_op_parallelism_threads or threads
    config.use_per_session_threads = not config.session_inter_op_thread_pool
    rewrites = config.graph_options.rewrite_options
    if any(built.spec.training for built in pipelines):
        # Training keeps most intermediate values, so fused kernels save little, and they repack weights at every call.
        # Without them, and without reordered sums, the rounding does not depend on what is stashed either.
        rewrites.remapping = rewrites.remapping or rewrites.OFF
        rewrites.arithmetic_optimization = rewrites.arithmetic_optimization or rewrites.OFF


def _busy_devices(built: BuiltPipeline) -> int:
    takes_turns = built.spec.training and built.spec.schedule is PipelineSchedule.Sequential
    return built.placement.copies if takes_turns else built.placement.loops
