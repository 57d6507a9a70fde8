"""A session that is set up for the pipelines in its graph."""

import re
from typing import Any, Optional

from pipestages import cluster, tfcompat
from pipestages.core.backends import prepare_devices
from pipestages.core.kernels import Kernels
from pipestages.engine import built_pipelines, configure_session, find_built
from pipestages.tfcompat import tf


class Session(tf.Session):
    """A `tf.compat.v1.Session` with the devices and thread pools that suit the graph's pipelines.

    Make it after them. A plain session gives the same results, perhaps more slowly. In a cluster it runs there, and its
    variables are still its own: no other session of the same servers sees them.

    Args:
        target: the server to connect to. Empty means this process's cluster if it has one, and else this process.
        graph: the graph to run. None is the default graph.
        config: a `tf.ConfigProto`. What it sets is kept, and the rest is chosen for the pipelines.
    """

    def __init__(
        self, target: str = "", graph: Optional[tf.Graph] = None, config: Optional[tf.ConfigProto] = None
    ) -> None:
        graph = graph or tf.get_default_graph()
        joined = None if target else cluster.current()
        target = joined.target if joined else target
        super().__init__(target, graph, session_config(graph, config, remote=bool(target)))
        if not target:  # only now, since a half-made session complains when it is collected
            _refuse_remote_pipelines(graph)
        prepare_devices(graph)

    def run(self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None) -> Any:
        try:
            return super().run(fetches, feed_dict, options, run_metadata)
        except tf.errors.ResourceExhaustedError as error:
            tfcompat.set_error_message(error, _memory_advice(error) + error.message)
            raise

    def set_step(self, step: int) -> None:
        """Set the step count from which random ops draw. A resumed run needs this, since no checkpoint holds it.

        Args:
            step: the number of steps that are already done.
        """
        for built in built_pipelines(self.graph):
            built.step_counter.set(self, step)


def kernels_of(op: tf.Operation) -> Optional[Kernels]:
    """The `Kernels` that the engine chose for a pipeline; None on another back end.

    Args:
        op: what `pipeline()` returned.
    """
    built = find_built(op)
    return built.needs.kernels if built else None


def failed_stage(error: tf.errors.OpError) -> Optional[int]:
    """The stage of the op that raised `error`, if it is in one."""
    stage = re.search(r"/stage_(\d+)/", error.op.name if error.op is not None else error.message)
    return int(stage.group(1)) if stage else None


def _memory_advice(error: tf.errors.OpError) -> str:
    stage = failed_stage(error)
    place = "" if stage is None else f" in stage {stage}"
    return f"Out of memory{place}. Use recomputation, a smaller micro-batch or more devices.\n"


def _refuse_remote_pipelines(graph: tf.Graph) -> None:
    remote = [built.placement.used for built in built_pipelines(graph) if built.placement.is_remote]
    if remote:
        raise ValueError(
            f"The pipeline runs on {', '.join(remote[0])}, but this process is in no cluster. Set TF_CONFIG, or give "
            "the session the target of one of the cluster's servers."
        )


def session_config(graph: tf.Graph, base: Optional[tf.ConfigProto] = None, remote: bool = False) -> tf.ConfigProto:
    """The `tf.ConfigProto` that `Session` would use, for sessions that other code opens.

    Args:
        graph: the graph, with its pipelines already built.
        base: a config whose settings are kept. It is not changed. None starts from an empty one.
        remote: whether the session will connect to a server.
    """
    config = tf.ConfigProto()
    if base is not None:
        config.CopyFrom(base)
    pipelines = built_pipelines(graph)
    remote = remote or any(built.placement.is_remote for built in pipelines)
    return configure_session(config, [built.needs for built in pipelines], remote)
