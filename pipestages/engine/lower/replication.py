"""`Replication`: the variables of which every copy of the pipeline keeps its own, whole or as a slice."""

from typing import Dict, List

from pipestages.base.notices import report_once
from pipestages.base.text import shorten
from pipestages.core.spec import STATE_SHARDING
from pipestages.engine.analyse.dataflow import Dataflow, Rate
from pipestages.engine.analyse.replicas import Divergence
from pipestages.engine.buffers.mirrors import Mirrors, read
from pipestages.engine.buffers.sliced_state import SlicedState
from pipestages.engine.devices.placement import Placement
from pipestages.engine.devices.variables import counterparts
from pipestages.engine.partition.update_groups import Group, UpdateGroups, can_mirror
from pipestages.graph.loops import after
from pipestages.graph.storage import RawVariable, held_by
from pipestages.graph.types import Dependency
from pipestages.tfcompat import redirected, tf


class Replication:
    """
    Attributes:
        mirrors: of the variables that all copies update alike, and of those that the pipeline only reads.
        updated: for each variable of a group, the handle that each copy's update takes in its place.
    """

    def __init__(self, flow: Dataflow, divergence: Divergence, placement: Placement, sliced: bool) -> None:
        self.update = UpdateGroups(flow, divergence, placement, sliced)
        groups, devices = self.update.groups, counterparts(placement)
        whole = [handle for group in groups for handle in group.variables if handle not in group.state]
        self.mirrors = Mirrors(whole + [one for one in _only_read(flow) if one.device in devices], devices)
        self._stores: List[SlicedState] = []
        self.updated = {handle: self._handles(group, handle) for group in groups for handle in group.variables}
        _refuse_other_layouts(flow, self._stores)
        _report(self.update.left, sliced, placement)

    def begin_run(self) -> List[Dependency]:
        """Catch up with whatever has been written to the variables since the last run."""
        ends: List[Dependency] = [*self.mirrors.refresh()]
        with after(ends):
            for group in self.update.groups:
                ends += self._cut_weights(group)
        return ends + self._refuse_bypasses()

    def _handles(self, group: Group, handle: tf.Tensor) -> List[tf.Tensor]:
        if group.slices is None:
            return self.mirrors.of(handle)
        if handle in group.state:
            variable = group.state[handle]
            store = getattr(variable, "store", None) or SlicedState(variable, group.slices, group.devices)
            self._stores += [store] if (store.slices, store.devices) == (group.slices, group.devices) else []
            return store.handles
        like = held_by(handle.op)
        return [
            RawVariable("weight_slice", like.dtype, group.slices.shape(like.shape, copy), device).handle
            for copy, device in enumerate(group.devices)
        ]

    def _cut_weights(self, group: Group) -> List[tf.Operation]:
        writes = []
        for handle in (one for one in group.variables if one not in group.state):
            for copy, (whole, own) in enumerate(zip(self.mirrors.of(handle), self.updated[handle])):
                if group.slices is not None:
                    with tf.device(own.device):
                        value = group.slices.take(read(whole), copy)
                        writes.append(tf.raw_ops.AssignVariableOp(resource=own, value=value))
        return writes

    def _refuse_bypasses(self) -> List[Dependency]:
        found: Dict[str, List[tf.Tensor]] = {}
        for flag in (store.is_bypassed() for store in self._stores):
            found.setdefault(flag.device, []).append(flag)
        message = (
            f"Optimizer state that {STATE_SHARDING} has sliced was written through its handle, which the slices do not "
            "follow. Set it with the variable's assign or load, or with a tf.train.Saver."
        )
        checks: List[Dependency] = []
        for device, flags in found.items():
            with tf.device(device):
                checks.append(tf.Assert(tf.logical_not(tf.reduce_any(flags)), [message]))
        return checks


def _only_read(flow: Dataflow) -> List[tf.Tensor]:
    written = {handle for op in flow.ops if flow.effects(op).writes for handle in flow.variables(op)}
    in_stages = [op for op in flow.ops if Rate.STEP <= flow.rates[op] <= Rate.MICRO_BATCH]
    handles = dict.fromkeys(handle for op in in_stages for handle in flow.variables(op))
    return [handle for handle in handles if handle not in written and can_mirror(handle)]


def _refuse_other_layouts(flow: Dataflow, stores: List[SlicedState]) -> None:
    used = {handle for op in flow.at(Rate.UPDATE) for handle in flow.variables(op)}
    for variable in tf.global_variables():
        is_sliced = isinstance(variable, redirected.Redirected)
        if is_sliced and variable.op.outputs[0] in used and variable.store not in stores:
            raise ValueError(
                f"An earlier pipeline has sliced {variable.op.name} among its replicas, so this one can share its "
                f"optimizer only with the same devices and {STATE_SHARDING}. Build it in a graph of its own."
            )


def _report(left: Dict[str, str], sliced: bool, placement: Placement) -> None:
    for reason in dict.fromkeys(left.values()) if sliced or placement.is_remote else ():
        names = shorten([name for name in left if left[name] == reason], 4)
        report_once(
            f"One replica updates {names} for all, so it holds the whole optimizer state and gets every replica's "
            f"gradient: {reason}."
        )
