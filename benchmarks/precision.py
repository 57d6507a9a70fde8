"""Prints the stash sizes and step times of docs/precision.md."""

import statistics
from typing import Any, Dict, Mapping

from benchmarks.steps import Training, interleaved, print_row, ratio, timing_arguments
from pipestages.engine.registry import built_pipelines
from pipestages.schedule import Kind

# One micro-batch a step keeps the rounds short, and gives the update its largest share of a step.
SETTINGS = {"gradient_accumulation_count": 1, "loss_scaling": 128}
DTYPES = ("float32", "bfloat16", "float16")
LESS_FUSED = {
    "nothing fused": {"fused_adam": False, "fused_clip_norm": False},
    "Adam fused": {"fused_adam": True, "fused_clip_norm": False},
}

Groups = Dict[str, Dict[str, Training]]


def prepare() -> Groups:
    """Groups of trainings, each to be set against the first of its group."""
    groups = {config: {dtype: _training(config, dtype) for dtype in DTYPES} for config in ("digits", "bert-tiny")}
    less_fused = {name: _training("bert-tiny", policy) for name, policy in LESS_FUSED.items()}
    return {**groups, "bert-tiny in float32": {**less_fused, "both fused": groups["bert-tiny"]["float32"]}}


def report(groups: Mapping[str, Mapping[str, Training]], rounds: int, seconds: float) -> None:
    print_row("config", "policy", "stash, KiB", "ms a step", "against the first")
    for title, trainings in groups.items():
        times = interleaved(trainings, rounds, seconds)
        first = next(iter(times.values()))
        for name, training in trainings.items():
            stash, step = f"{stash_bytes(training) / 1024:,.0f}", f"{statistics.median(times[name]) * 1000:,.1f}"
            print_row(title, name, stash, step, ratio(times[name], first))


def stash_bytes(training: Training) -> int:
    """What all stages together keep of one micro-batch between its forward and its backward pass."""
    links = built_pipelines(training.session.graph)[0].program.links
    kept = {t for (a, b), tensors in links.items() if a.kind is Kind.F and b.kind is not Kind.F for t in tensors}
    return sum((tensor.shape.num_elements() or 0) * tensor.dtype.size for tensor in kept)


def _training(config: str, policy: Any) -> Training:
    return Training(config, {**SETTINGS, "precision_policy": policy})


if __name__ == "__main__":
    arguments = timing_arguments("precision", __doc__)
    report(prepare(), arguments.rounds, arguments.seconds)
