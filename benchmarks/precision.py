"""`python -m benchmarks.precision`: prints the tables of stash sizes and step times in docs/precision.md."""

import argparse
import statistics
import time
from typing import Dict, List, Mapping

import pipestages as ps
from pipestages.engine.registry import built_pipelines
from pipestages.run import Mode
from pipestages.run.job import load_job
from pipestages.run.runner import Runner, fresh_graph
from pipestages.schedule import Kind
from pipestages.tfcompat import tf

# One micro-batch a step keeps the rounds short, and gives the update its largest share of a step.
SETTINGS = {"generated_data": True, "gradient_accumulation_count": 1, "loss_scaling": 128}
DTYPES = ("float32", "bfloat16", "float16")
LESS_FUSED = {
    "nothing fused": ps.PrecisionPolicy(fused_adam=False, fused_clip_norm=False),
    "Adam fused": ps.PrecisionPolicy(fused_adam=True, fused_clip_norm=False),
}


class Training:
    """A bundled config's training step under one policy."""

    def __init__(self, config: str, policy: ps.PrecisionPolicy) -> None:
        model = load_job(config, overrides=[SETTINGS]).model
        with fresh_graph(model.config):
            self._runner = Runner(model, Mode.TRAIN)
            self._runner.options["precision"] = policy
            self._runner.build(model.train_data(0))
            self._session = ps.Session()
            self._set_up = [tf.global_variables_initializer(), self._runner.initializer]

    def stash_bytes(self) -> int:
        """What all stages together keep of one micro-batch between its forward and its backward pass."""
        links = built_pipelines(self._session.graph)[0].program.links
        kept = {t for (a, b), tensors in links.items() if a.kind is Kind.F and b.kind is not Kind.F for t in tensors}
        return sum((tensor.shape.num_elements() or 0) * tensor.dtype.size for tensor in kept)

    def warm_up(self) -> None:
        self._session.run(self._set_up)
        self.step_time(0)

    def step_time(self, seconds: float) -> float:
        start, steps = time.perf_counter(), 0
        while not steps or time.perf_counter() - start < seconds:
            self._runner.call(self._session, 1e-4)
            steps += 1
        return (time.perf_counter() - start) / steps


def compare(title: str, trainings: Mapping[str, Training], rounds: int, seconds: float) -> None:
    """Prints a row for each training. Its time is set against the first one's within each round."""
    times: Dict[str, List[float]] = {name: [] for name in trainings}
    for training in trainings.values() if rounds else ():
        training.warm_up()
    for _ in range(rounds):
        for name, training in trainings.items():
            times[name].append(training.step_time(seconds))
    for name, training in trainings.items():
        cells = [title, name, f"{training.stash_bytes() / 1024:,.0f}"]
        ratios = [ours / first for ours, first in zip(times[name], next(iter(times.values())))]
        if ratios:
            cells.append(f"{statistics.median(times[name]) * 1000:,.1f}")
            cells.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
        print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="0 gives the stash sizes alone")
    parser.add_argument("--seconds", type=float, default=0.2, help="for each policy in each round")
    arguments = parser.parse_args()
    timing = (arguments.rounds, arguments.seconds)
    print("| config | policy | stash, KiB | ms a step | against the first |\n|---|---|---|---|---|")
    for config in ("digits", "bert-tiny"):
        trainings = {dtype: Training(config, ps.PrecisionPolicy(dtype)) for dtype in DTYPES}
        compare(config, trainings, *timing)
    if arguments.rounds:
        less_fused = {name: Training("bert-tiny", policy) for name, policy in LESS_FUSED.items()}
        compare("bert-tiny", {**less_fused, "Adam and clip-norm fused": trainings["float32"]}, *timing)


if __name__ == "__main__":
    main()
