"""The validator: it checks a schedule, and points at the action that is at fault."""

from typing import Dict, List, Set, Tuple

from pipestages.errors import UserError
from pipestages.schedule.actions import Action, Kind, Schedule


class ScheduleError(UserError):
    """The `UserError` for a schedule that would hang, or would not compute one step."""


def validate(schedule: Schedule) -> None:
    """Check that a schedule runs to its end and does every action exactly once, or raise `ScheduleError`.

    A stage must stay on one device and take its micro-batches in order, which is what makes results equal bit for bit
    under all schedules.

    Args:
        schedule: the `Schedule` to check.

    Example:
        >>> from pipestages.schedule import Schedule, ScheduleError, validate
        >>> try:
        ...     validate(Schedule.parse("0F0 0B0"))
        ... except ScheduleError as error:
        ...     print("missing 0W0" in str(error))
        True
    """
    execution_order(schedule)


def needs(action: Action, stages: int) -> List[Action]:
    """The actions that must end before `action` starts, with BW spelt as B and W."""
    stage, kind, micro_batch = action
    if kind is Kind.F:
        return [Action(stage - 1, Kind.F, micro_batch)] if stage else []
    if kind is Kind.W:
        return [Action(stage, Kind.B, micro_batch)]
    later = [Action(stage + 1, Kind.B, micro_batch)] if stage + 1 < stages else []
    return [Action(stage, Kind.F, micro_batch)] + later


def execution_order(schedule: Schedule) -> List[Action]:
    """All actions, each after those that it needs and those before it on its device."""
    _check_complete(schedule)
    stages = len(schedule.stage_devices)
    positions = [0] * len(schedule.devices)
    order: List[Action] = []
    done: Set[Action] = set()
    while True:
        before = len(order)
        for device, actions in enumerate(schedule.devices):
            while positions[device] < len(actions) and done.issuperset(needs(actions[positions[device]], stages)):
                order.append(actions[positions[device]])
                done.update(order[-1].parts())
                positions[device] += 1
        if len(order) == before:
            break
    waits = [
        f"{_place(schedule, device, position)} waits for {need}"
        for device, (actions, position) in enumerate(zip(schedule.devices, positions))
        if position < len(actions)
        for need in needs(actions[position], stages)
        if need not in done
    ]
    if waits:
        raise ScheduleError("The schedule deadlocks:\n  " + "\n  ".join(waits))
    return order


def _check_complete(schedule: Schedule) -> None:
    devices = schedule.stage_devices
    if not devices:
        raise ScheduleError("The schedule has no actions.")
    due: Dict[Tuple[int, Kind], int] = {}
    for device, actions in enumerate(schedule.devices):
        for position, action in enumerate(actions):
            if devices[action.stage] != device:
                place = _place(schedule, device, position)
                raise ScheduleError(f"Stage {action.stage} is on device {devices[action.stage]} and also on {place}.")
            for part in action.parts():
                expected = due.get(part[:2], 0)
                if part.micro_batch != expected:
                    fault = "is repeated" if part.micro_batch < expected else "comes too early"
                    raise ScheduleError(
                        f"{part} {fault} on {_place(schedule, device, position)}: a stage takes its micro-batches in "
                        f"order, and {part._replace(micro_batch=expected)} is next."
                    )
                due[part[:2]] = expected + 1
    count, kinds = schedule.count, (Kind.F, Kind.B, Kind.W) if schedule.trains else (Kind.F,)
    for stage in range(max(devices) + 1):
        for kind in kinds:
            if due.get((stage, kind), 0) < count:
                raise ScheduleError(f"The schedule is missing {Action(stage, kind, due.get((stage, kind), 0))}.")


def _place(schedule: Schedule, device: int, position: int) -> str:
    nearby = list(enumerate(schedule.devices[device]))[max(position - 3, 0) : position + 3]
    text = " ".join(f"[{action}]" if index == position else str(action) for index, action in nearby)
    return f"device {device}, action {position} ({text})"
