"""How near the engine comes to two limits: the schedule's ideal speed-up, and the machine's multiply-add peak."""

import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import List

from benchmarks.contenders.processes import ENGINE, ONE_CORE
from benchmarks.tables import speed
from benchmarks.workloads import DEVICES, Workload, device_mapping
from pipestages.schedule import build_schedule, simulate

HEADER = ["workload", "against one core", "ideal", "share of the ideal", "GFLOP/s", "peak", "share of the peak"]


def peak() -> float:
    """GFLOP/s of as many cores as there are devices, all busy at once. It needs a C compiler."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = str(Path(__file__).with_name("peak.c")), str(Path(folder, "peak"))
        subprocess.run(["cc", "-O2", "-march=native", "-ffp-contract=fast", source, "-o", program], check=True)
        runs = [subprocess.Popen([program], stdout=subprocess.PIPE) for _ in range(DEVICES)]
        return sum(float(run.communicate()[0]) for run in runs)


def transformer_operations(workload: Workload) -> float:
    """The floating-point operations of one example's matrix products. The first layer's input needs no gradient."""
    tokens, width = workload.tokens, workload.width
    layer = 2 * tokens * (12 * width**2 + 2 * tokens * width)
    return 3 * workload.layers * layer - 2 * tokens * 3 * width**2


def row(workload: Workload, rounds: int, seconds: float) -> List[str]:
    speeds = speed.measure(workload, [ENGINE, ONE_CORE], rounds, seconds)
    gain = statistics.median(speed.ratios(speeds, ONE_CORE))
    schedule = simulate(build_schedule(workload.schedule, device_mapping(workload.schedule), workload.count))
    ideal = DEVICES * (1 - schedule.bubble / schedule.step_time)
    cells = [workload.name, f"{gain:.2f}", f"{ideal:.2f}", f"{gain / ideal:.0%}"]
    if workload.kind != "transformer":
        return cells + [""] * 3
    rate, limit = statistics.median(speeds[ENGINE]) * transformer_operations(workload) / 1e9, peak()
    return cells + [f"{rate:.0f}", f"{limit:.0f}", f"{rate / limit:.0%}"]
