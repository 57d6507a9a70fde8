"""ZB-V of Qi et al., arXiv:2401.10241, whose warm-up and cool-down follow no pattern of ticks.

Device d of p holds chunk `a` on the way down and chunk `b` on the way back up:

    device 0    a ╲         ╱ b
    device 1      a ╲     ╱ b
    device 2        a ─── b

A chunk is any number of neighbouring stages, even none, so [0, 1, 2, 3, 0] is a V too.
"""

import collections
from typing import Dict, Iterator, List, Sequence

from pipestages.schedule.actions import Action, Kind, Schedule
from pipestages.schedule.validator import ScheduleError

_Chunks = Dict[str, List[int]]


def zero_bubble_v(device_mapping: Sequence[int], count: int) -> Schedule:
    chunks = _chunks(device_mapping)
    p = len(chunks)
    orders = {
        device: tuple(_actions(_rule(d, p, max(count, 2 * p - 1)), chunks[device], count))
        for d, device in enumerate(chunks)
    }
    return Schedule(tuple(orders.get(device, ()) for device in range(max(device_mapping) + 1)))


def _rule(d: int, p: int, m: int) -> str:
    """Each word is a kind and a chunk, and takes the oldest micro-batch that has not had it."""
    r = p - 1 - d
    warm_up = (2 * r + 1) * "Fa " + d * "Fb Fa " + (r + 1) * "Fb Bb Wb "
    cool_down = d * "Ba Bb " + (r + 1) * "Ba Wa " + d * "Wb " + d * "Wa "
    return warm_up + (m - p) * "Fa Ba Wa Fb Bb Wb " + cool_down


def _actions(words: str, chunks: _Chunks, count: int) -> Iterator[Action]:
    done: Dict[str, int] = collections.Counter()
    for word in words.split():
        kind, stages = Kind(word[0]), chunks[word[1]]
        if done[word] < count:
            yield from (Action(stage, kind, done[word]) for stage in (stages if kind is Kind.F else stages[::-1]))
        done[word] += 1


def _chunks(device_mapping: Sequence[int]) -> Dict[int, _Chunks]:
    """The stages of each device's chunks, with the devices in the order of the way down."""
    down = list(dict.fromkeys(device_mapping))
    depths = [down.index(device) for device in device_mapping]
    bottom = depths.index(len(down) - 1)
    if depths != sorted(depths[:bottom]) + sorted(depths[bottom:], reverse=True):
        raise ScheduleError(
            f"ZeroBubbleV needs stages that go down the devices and come back up, such as [0, 1, 1, 0], but "
            f"device_mapping is {list(device_mapping)}. Change it, or use Looped or ZeroBubble."
        )
    turn = bottom + (depths.count(len(down) - 1) + 1) // 2
    chunks: Dict[int, _Chunks] = {device: {"a": [], "b": []} for device in down}
    for stage, device in enumerate(device_mapping):
        chunks[device]["a" if stage < turn else "b"].append(stage)
    return chunks
