"""`Workload`: the sizes, costs and traits of a pipeline on which the choice of kernels rests."""

from pipestages import cluster, tfcompat
from pipestages.base import machine
from pipestages.engine.analyse.dataflow import Rate, joins_replicas
from pipestages.engine.kernels.operations import VIEWS
from pipestages.engine.lower.lowering import Analysis, Counts
from pipestages.graph import costs
from pipestages.graph.effects import PYTHON_OPS, nodes_within
from pipestages.schedule import PipelineSchedule
from pipestages.tfcompat import tf

_SECONDS_PER_OP = 2e-6  # in TensorFlow's executor
_STEERING_OPS = 30  # in each device's loop


class Workload:
    """
    Attributes:
        ops: those that run for each micro-batch.
        turns: the micro-batches that each copy of the pipeline takes in a step; None if a tensor says.
        busy: how many devices the schedule keeps at work at once.
        cluster: the one that it runs on, if this process has joined it.
        fixed_threads: those within a kernel, where a session cannot choose: in eager code, and in a cluster's servers.
        seconds: a guess at one micro-batch's time on one core.
        size: the bytes of all that one micro-batch computes.
        weights: the bytes of what all micro-batches share.
    """

    def __init__(self, analysis: Analysis, counts: Counts) -> None:
        self.spec, self.placement, flow = analysis.spec, analysis.placement, analysis.flow
        self.ops, count = flow.at(Rate.MICRO_BATCH), counts.micro_batches
        self.turns = count * self.placement.fold if isinstance(count, int) else None
        self.cluster = cluster.current() if self.placement.is_remote else None
        self.fixed_threads = self.cluster.workers[0].cores if self.cluster else flow.trace.context.threads
        self.trains = len(analysis.kinds) > 1
        self.takes_turns = bool(self.spec.training) and self.spec.schedule is PipelineSchedule.Sequential
        self.busy = self.placement.copies if self.takes_turns else self.placement.loops
        self.on_cpu = all(tf.DeviceSpec.from_string(name).device_type in ("CPU", None) for name in self.placement.used)
        nodes = (node for op in flow.ops for node in nodes_within(op.graph, op.node_def))
        self.calls_python = any(node.op in PYTHON_OPS for node in nodes)
        self.joins_replicas = any(joins_replicas(flow, op) for op in self.ops)
        self.size = sum(costs.size(tensor) for op in self.ops if op.type not in VIEWS for tensor in op.outputs)
        self.weights = sum(costs.size(tensor) for op in flow.at(Rate.STEP) for tensor in op.outputs)
        self.seconds = sum(map(costs.arithmetic, self.ops)) / costs.FLOPS + 2 * self.size / costs.BYTES_PER_SECOND
        self.seconds += (len(self.ops) + _STEERING_OPS * self.placement.loops) * _SECONDS_PER_OP

    def key(self) -> str:
        """Differs between pipelines, and between machines, for which other kernels may be fastest."""
        spec = self.spec
        ops = sorted((op.type, [(t.dtype.name, str(t.shape)) for t in (*op.inputs, *op.outputs)]) for op in self.ops)
        layout = (self.placement, self.turns, str(spec.schedule), spec.recomputation, self.fixed_threads)
        return machine.digest(this_machine(), ops, layout, spec.training and spec.training.merged)


def this_machine() -> str:
    """Differs between machines on which the same kernels may round otherwise, or others be fastest."""
    gpus = machine.gpus()[:1] * tfcompat.visible_gpus()
    return machine.digest(machine.processor(), machine.cores(), gpus, tf.__version__, tfcompat.onednn_is_off())
