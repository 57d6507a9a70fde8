"""Turns the schedule into the tables that drive each device's loop.

A device has one slot for each of its segments, in the order in which a micro-batch meets them. An iteration of its loop
walks the slots once and runs those that its row switches on, so any order of actions is a sequence of rows:

    actions  F0 F1 BW0 F2 BW1 F3 BW2 BW3      slots    F  BW   repeats
                                              rows     x  .    1
                                                       x  x    3
                                                       .  x    1

The graph holds each repeating block of rows once, so its size does not depend on the count.
"""

import functools
from typing import Dict, List, Sequence, Tuple, Union

import numpy as np

from pipestages import tfcompat
from pipestages.base.notices import report_once
from pipestages.core.spec import PipelineSpec
from pipestages.engine.devices.placement import Placement
from pipestages.engine.lower.repetition import compress, expand
from pipestages.engine.partition.segments import Partition, SegmentKey
from pipestages.schedule import Action, Kind, PipelineSchedule, Schedule, ScheduleError, build_schedule, validate
from pipestages.tfcompat import tf

AnySchedule = Union[PipelineSchedule, Schedule]


def action_kinds(spec: PipelineSpec, count: Union[int, tf.Tensor], trains: bool) -> Tuple[Kind, ...]:
    """The kinds of segment that the schedule calls for. A user's own schedule is checked against the pipeline here."""
    schedule = spec.schedule
    if isinstance(schedule, Schedule):
        validate(schedule)
        found = (schedule.count, [device for _, device in sorted(schedule.stage_devices.items())], schedule.trains)
        wanted = (count if isinstance(count, int) else "a tensor of", spec.flat_device_mapping, trains)
        if found != wanted:
            text = "{} micro-batches, stages on devices {}, and training={}"
            raise ScheduleError(f"The schedule is for {text.format(*found)}; the pipeline has {text.format(*wanted)}.")
    else:
        _report_unshared_devices(schedule, spec.flat_device_mapping)
        schedule = build_schedule(schedule, spec.flat_device_mapping, 1, trains)
    if any(action.kind is Kind.W for action in schedule.actions()):
        return (Kind.F, Kind.B, Kind.W)
    return (Kind.F, Kind.BW) if trains else (Kind.F,)


def _report_unshared_devices(schedule: PipelineSchedule, mapping: Sequence[int]) -> None:
    example = [0, 1, *schedule.second_round([0, 1])]
    if len(example) > 2 and len(set(mapping)) == len(mapping):
        report_once(f"{schedule.name} gains only if devices hold several stages, as with device_mapping={example}.")


class Tables:
    """
    Attributes:
        slots: for each logical device, its segments.
        turns: how many times in a row an action runs. Folded replicas are just more micro-batches, unless they have to
            meet within each one, or the schedule is written for one replica.
    """

    def __init__(self, schedule: AnySchedule, partition: Partition, placement: Placement) -> None:
        self._schedule, self._placement = schedule, placement
        self.slots: Dict[int, List[SegmentKey]] = {}
        for key in partition.segments:
            self.slots.setdefault(placement.stage_devices[key.stage], []).append(key)
        self.turns = placement.fold if partition.joins_replicas or isinstance(schedule, Schedule) else 1
        self.trains = any(key.kind is not Kind.F for key in partition.segments)

    def rows(self, count: Union[int, tf.Tensor]) -> Dict[int, tf.Tensor]:
        """For each logical device, the table that its loop reads."""
        if isinstance(count, int):
            arrays: Sequence[tf.Tensor] = self._encode(count)
        else:
            encode = functools.lru_cache(maxsize=16)(self._encode)
            arrays = tfcompat.pure_call(lambda n: encode(int(n)), [count], [tf.bool, tf.int32] * len(self.slots))
        rows = {}
        for (device, slots), kept, blocks in zip(self.slots.items(), arrays[0::2], arrays[1::2]):
            rows[device] = _for_the_loop(expand(tf.reshape(kept, [-1, len(slots)]), blocks), len(slots))
        return rows

    def _encode(self, count: int) -> List[np.ndarray]:
        schedule = self._schedule
        if not isinstance(schedule, Schedule):
            count *= self._placement.fold // self.turns
            schedule = build_schedule(schedule, self._placement.stage_devices, count, self.trains)
        longest_period = 2 * len(self._placement.stage_devices) * self.turns  # that of Looped
        arrays: List[np.ndarray] = []
        for device, slots in self.slots.items():
            arrays += compress(pack_rows(schedule.devices[device], slots, self.turns), longest_period)
        return arrays


def _for_the_loop(rows: tf.Tensor, slots: int) -> tf.Tensor:
    """The rows end to end. Each has where the next one starts, -1, and then each slot's turn, or -1 where it is off.

    One op takes a row apart, however long it is, whereas a count or a constant in the loop costs several.
    """
    is_on = tf.cast(rows, tf.int32)
    following = tf.range(1, tf.shape(rows)[0] + 1)[:, None] * (slots + 2)
    return tf.reshape(tf.concat([following, -tf.ones_like(following), tf.cumsum(is_on) * is_on - 1], 1), [-1])


def pack_rows(actions: Sequence[Action], slots: Sequence[SegmentKey], turns: int) -> np.ndarray:
    columns: Dict[Tuple[int, Kind], List[int]] = {}
    for column, key in enumerate(slots):
        columns.setdefault(key[:2], []).extend([column] * turns)
    for stage, kind in list(columns):
        if kind is Kind.W:
            columns[stage, Kind.BW] = columns[stage, Kind.B] + columns[stage, Kind.W]
    order = np.array([column for action in actions for column in columns[action[:2]]])
    row_numbers = np.append(0, np.cumsum(order[1:] <= order[:-1]))
    rows = np.zeros((row_numbers[-1] + 1, len(slots)), bool)
    rows[row_numbers, order] = True
    return rows
