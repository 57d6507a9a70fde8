"""The simulator's forecast for BERT-large, from operation counts. Nothing is run, and transfers are free."""

from typing import Iterable, List

from benchmarks.workloads import device_mapping
from pipestages.schedule import Costs, PipelineSchedule, build_schedule, simulate

WIDTH, TOKENS, COUNT = 1024, 512, 128
DEVICE_COUNTS = (4, 8, 16, 32, 64)
SCHEDULES = [PipelineSchedule[name] for name in ("Interleaved", "ZeroBubble", "Looped", "ZeroBubbleV")]
HEADER = ["devices"] + [schedule.name for schedule in SCHEDULES]


def speed_up(schedule: PipelineSchedule, devices: int) -> float:
    """Over one device, with the encoder's work cut evenly. Attention's own products have no W."""
    weights, attention = 12 * WIDTH**2, 2 * TOKENS * WIDTH
    costs = Costs(weights + attention, weights + 2 * attention, weights)
    step = simulate(build_schedule(schedule, device_mapping(schedule.name, devices), COUNT), costs)
    return devices * (1 - step.bubble / step.step_time)


def rows() -> Iterable[List[str]]:
    for devices in DEVICE_COUNTS:
        yield [str(devices)] + [f"{speed_up(schedule, devices):.1f}" for schedule in SCHEDULES]
