"""What the copies of a pipeline send each other in a step: gradients, and with sliced state the new weights.

    stage 1   F B F B F B   reduce
    stage 0  F F B F B     B  reduce   update   gather weights, if each copy has updated a slice

A stage's gradients leave in buckets as soon as its device has ended, while earlier stages still work.
"""

from typing import Dict, List, NamedTuple, Sequence, Tuple

from pipestages.engine.buffers import mirrors
from pipestages.engine.buffers.accumulators import Accumulator, summed
from pipestages.engine.devices.collectives import connect
from pipestages.engine.lower.replication import Replication
from pipestages.engine.lower.resources import Resources
from pipestages.engine.partition.update_groups import Group
from pipestages.engine.trace.gradients import Gradient
from pipestages.graph.buckets import buckets, bytes_of, pack, unpack
from pipestages.graph.loops import after
from pipestages.graph.slices import Slices
from pipestages.graph.storage import held_by
from pipestages.graph.types import Dependency
from pipestages.tfcompat import tf

StageEnds = Dict[int, List[tf.Operation]]  # for each stage, what marks the end of the loop that runs it in each copy


class _Entry(NamedTuple):
    """A gradient or a weight in a bucket."""

    tensor: tf.Tensor
    group: Group
    like: tf.TensorSpec

    @property
    def slices(self) -> Slices:
        assert self.group.slices is not None
        return self.group.slices


class Exchange:
    """One step's.

    Attributes:
        sums: after `reduce`, for each gradient's placeholder, each copy's sum over all copies, or its slice of that.
    """

    def __init__(self, replication: Replication, resources: Resources) -> None:
        self.replication, self._groups = replication, replication.update.groups
        self._links = {devices: connect(devices) for devices in dict.fromkeys(one.devices for one in self._groups)}
        self._last: Dict[Tuple[str, ...], List[tf.Tensor]] = {}
        self._parts: Dict[tf.Tensor, List[Tuple[int, Accumulator]]] = {}
        for partial, accumulator in resources.accumulators.items():
            self._parts.setdefault(partial.gradient.total, []).append((partial.stage, accumulator))
        self.sums: Dict[tf.Tensor, List[tf.Tensor]] = {}

    def reduce(self, ends: StageEnds, may_fail: Sequence[int]) -> List[Dependency]:
        """Sum the gradients. No collective starts before the stages that `may_fail` have ended.

        Nor before its own stage has ended in every copy, which shows that all data has come and passed forward.
        """
        by_stage: Dict[int, List[_Entry]] = {}
        for group in self._groups:
            for gradient in group.gradients:
                by_stage.setdefault(self._last_to_end(gradient), []).append(self._entry(gradient, group))
        for stage in sorted(by_stage, reverse=True):
            gate = tf.group([end for one in dict.fromkeys([stage, *may_fail]) for end in ends[one]])
            for bucket in _buckets(by_stage[stage]):
                self._reduce(bucket, ends, gate)
        return [tensor for last in self._last.values() for tensor in last]

    def gather_weights(self, updated: Sequence[Dependency]) -> List[Dependency]:
        """Once every copy has `updated` its slices, give each the whole weights."""
        entries = [
            _Entry(handle, group, held_by(handle.op))
            for group in self._groups
            for handle in group.variables
            if group.slices is not None and handle not in group.state
        ]
        if not entries:
            return []
        written: Dict[str, List[Dependency]] = {}
        with after(updated):
            for bucket in _buckets(entries):
                written.update(self._gather(bucket, written))
        return [op for ops in written.values() for op in ops]

    def _last_to_end(self, gradient: Gradient) -> int:
        return min(stage for stage, _ in self._parts[gradient.total])

    def _entry(self, gradient: Gradient, group: Group) -> _Entry:
        return _Entry(
            gradient.total, group, tf.TensorSpec(gradient.total.shape, self._parts[gradient.total][0][1].dtype)
        )

    def _reduce(self, bucket: Sequence[_Entry], ends: StageEnds, gate: tf.Operation) -> None:
        group = bucket[0].group
        link, last, inputs = self._links[group.devices], self._last.get(group.devices, []), []
        for copy, device in enumerate(group.devices):
            # One bucket after the other, so that only one of them needs buffers.
            with tf.device(device), tf.control_dependencies(last[copy : copy + 1]):
                totals = [self._total(entry, copy, ends) for entry in bucket]
                if group.slices is None:
                    inputs.append(pack(totals))
                else:
                    inputs.append(tf.concat([one.slices.to_rows(total) for one, total in zip(bucket, totals)], 1))
        with tf.control_dependencies([gate]):
            results = link.all_reduce(inputs) if group.slices is None else link.reduce_scatter(inputs)
        self._last[group.devices] = results
        for copy, (device, result) in enumerate(zip(group.devices, results)):
            with tf.device(device):
                for entry, part in zip(bucket, _taken_apart(result, bucket, copy)):
                    self.sums.setdefault(entry.tensor, []).append(part)

    def _total(self, entry: _Entry, copy: int, ends: StageEnds) -> tf.Tensor:
        parts = []
        for stage, accumulator in self._parts[entry.tensor]:
            with tf.control_dependencies([ends[stage][copy]]):
                parts.append(accumulator.total(copy))
        total = summed(parts)
        total.set_shape(entry.like.shape)
        return total

    def _gather(self, bucket: Sequence[_Entry], earlier: Dict[str, List[Dependency]]) -> Dict[str, List[Dependency]]:
        replication, devices, rows = self.replication, bucket[0].group.devices, []
        for copy, device in enumerate(devices):
            with tf.device(device), tf.control_dependencies(earlier.get(device, [])):
                own = [one.slices.to_row(mirrors.read(replication.updated[one.tensor][copy])) for one in bucket]
                rows.append(tf.concat(own, 0))
        written: Dict[str, List[Dependency]] = {device: [] for device in devices}
        for copy, (device, matrix) in enumerate(zip(devices, self._links[devices].all_gather(rows))):
            with tf.device(device):
                for entry, part in zip(bucket, tf.split(matrix, _row_sizes(bucket), 1)):
                    handle, value = (
                        replication.mirrors.of(entry.tensor)[copy],
                        entry.slices.from_rows(part, entry.like.shape),
                    )
                    written[device].append(tf.raw_ops.AssignVariableOp(resource=handle, value=value))
                written[device] = [tf.group(written[device])]
        return written


def _buckets(entries: Sequence[_Entry]) -> List[List[_Entry]]:
    kinds: Dict[Tuple[Tuple[str, ...], tf.DType], List[_Entry]] = {}
    for entry in entries:
        kinds.setdefault((entry.group.devices, entry.like.dtype), []).append(entry)
    limit = mirrors.BUCKET_BYTES
    return [bucket for alike in kinds.values() for bucket in buckets(alike, lambda one: bytes_of(one.like), limit)]


def _row_sizes(bucket: Sequence[_Entry]) -> List[int]:
    return [entry.slices.row_size(entry.like.shape) for entry in bucket]


def _taken_apart(result: tf.Tensor, bucket: Sequence[_Entry], copy: int) -> List[tf.Tensor]:
    if bucket[0].group.slices is None:
        return unpack(result, [entry.like.shape for entry in bucket])
    rows = tf.split(result, _row_sizes(bucket))
    return [entry.slices.from_row(row, entry.like.shape, copy) for entry, row in zip(bucket, rows)]
