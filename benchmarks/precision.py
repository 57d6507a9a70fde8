"""Prints the tables of stash sizes and step times in docs/precision.md."""

import statistics
from typing import Any, Dict, List, Mapping, Tuple

from benchmarks.reporting import print_table, ratio
from benchmarks.steps import Training, timing_parser
from benchmarks.trials import interleaved
from pipestages.engine import built_pipelines
from pipestages.schedule import Kind

# One micro-batch a step keeps the rounds short, and gives the update its largest share of a step.
SETTINGS = {"gradient_accumulation_count": 1, "loss_scaling": 128}
CONFIGS, DTYPES = ("digits", "bert-tiny"), ("float32", "bfloat16", "float16")
FUSIONS = {
    "nothing fused": {"fused_adam": False, "fused_clip_norm": False},
    "Adam fused": {"fused_adam": True, "fused_clip_norm": False},
    "Adam and clip-norm fused": {"fused_adam": True, "fused_clip_norm": True},
}

Row = Tuple[str, ...]


def type_rows(rounds: int, seconds: float) -> List[Row]:
    rows: List[Row] = []
    for config in CONFIGS:
        trainings = {dtype: _training(config, dtype) for dtype in DTYPES}
        for dtype, against in _against_first(interleaved(trainings, rounds, seconds)).items():
            rows.append((config, dtype, f"{stash_bytes(trainings[dtype]) / 1024:,.0f}", against))
    return rows


def fusion_rows(rounds: int, seconds: float) -> List[Row]:
    times = interleaved({name: _training("bert-tiny", policy) for name, policy in FUSIONS.items()}, rounds, seconds)
    return [(name, f"{1e3 * statistics.median(times[name]):.1f}", one) for name, one in _against_first(times).items()]


def stash_bytes(training: Training) -> int:
    """What all stages together keep of one micro-batch between its forward and its backward pass."""
    links = built_pipelines(training.session.graph)[0].partition.links
    kept = {t for (a, b), tensors in links.items() if a.kind is Kind.F and b.kind is not Kind.F for t in tensors}
    return sum((tensor.shape.num_elements() or 0) * tensor.dtype.size for tensor in kept)


def _training(config: str, policy: Any) -> Training:
    return Training(config, {**SETTINGS, "precision_policy": policy})


def _against_first(times: Mapping[str, List[float]]) -> Dict[str, str]:
    first = next(iter(times.values()))
    return {name: "1" if turns is first else ratio(turns, first) for name, turns in times.items()}


def main() -> None:
    arguments = timing_parser("precision", __doc__).parse_args()
    timing = arguments.rounds, arguments.seconds
    print_table(("Config", "Type", "Stash, KiB", "Step time against float32"), type_rows(*timing))
    print_table(("bert-tiny in float32", "ms a step", "Against nothing fused"), fusion_rows(*timing))


if __name__ == "__main__":
    main()
