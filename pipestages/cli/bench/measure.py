"""Times one run in this process. Nothing is saved, logged or evaluated meanwhile."""

import contextlib
import math
import re
import resource
import sys
import time
from pathlib import Path
from typing import Any, Dict, Generator, Mapping, Sequence, Tuple

import numpy as np

from pipestages.base.failures import RunFailed
from pipestages.cli.bench.runs import Settings
from pipestages.core.backends import choose_backend
from pipestages.errors import UserError
from pipestages.run.job import Job, load_model
from pipestages.run.loop import TrainingLoop
from pipestages.run.model import Mode, Model
from pipestages.run.runner import Runner, fresh_graph
from pipestages.run.saved_plan import ensure_plan
from pipestages.run.storage.saving import non_finite
from pipestages.tfcompat import tf

# Each call into TensorFlow, as the samples that it took and what it gave.
_Calls = Generator[Tuple[int, Mapping[str, Any]], None, None]


def measure(layers: Sequence[Settings], mode: str, steps: int, warmup_steps: int) -> Dict[str, Any]:
    """Builds the pipeline and calls it once, warms it up, and then times each call."""
    model, training = load_model(*layers), Mode(mode) is Mode.TRAIN
    per_call = model.config["device_iterations"] if training else 1
    untimed, timed = 1 + math.ceil(warmup_steps / per_call), math.ceil(steps / per_call)
    if training:
        stop = (untimed + timed) * per_call
        calls = _training_calls(model if _lasts(model, stop) else load_model(*layers, {"num_train_steps": stop}), stop)
    else:
        calls = _inference_calls(model, Mode(mode))
    seconds = []
    with fresh_graph(model.config), contextlib.closing(calls):
        for _ in range(untimed + timed):
            start = time.perf_counter()
            samples, outputs = next(calls)
            seconds.append(time.perf_counter() - start)
    if non_finite(outputs):
        raise RunFailed(f"There are values that are not finite in {', '.join(non_finite(outputs))}.")
    return {
        "samples_per_second": samples * timed / sum(seconds[untimed:]),
        "global_batch_size": samples // per_call,
        "steps": timed * per_call,
        "compile_seconds": seconds[0],
        "warmup_seconds": sum(seconds[1:untimed]),
        "call_seconds": seconds[untimed:],
        "peak_memory_bytes": _peak_memory(),
        "metrics": {name: float(np.mean(outputs[name])) for name in outputs if training or name == "loss"},
        "backend": choose_backend(),
        "tensorflow": tf.__version__,
    }


def _lasts(model: Model, steps: int) -> bool:
    """Whether the config's own length, and with it the schedule of its learning rate, covers so many steps."""
    try:
        return model.train_steps() >= steps
    except UserError:  # If the data is at fault, reading it will say so.
        return False


def _training_calls(model: Model, stop: int) -> _Calls:
    ensure_plan(model)
    loop = TrainingLoop(Job(model, Path()), None, stop, stop)
    for metrics in loop.calls():
        yield loop.samples_per_call, metrics


def _inference_calls(model: Model, mode: Mode) -> _Calls:
    """Goes round the examples without end, so that every step is full and none is padding."""
    examples = model.examples(mode)
    if examples is None or examples.count < 1:
        raise UserError(f"The config names no examples for {mode.value}. Name some, or set generated_data.")
    runner = Runner(model, mode)
    runner.build(examples.dataset.repeat().batch(model.config["micro_batch_size"], drop_remainder=True))
    with runner.open() as session:
        while True:
            yield runner.global_batch_size, runner.call(session)


def _peak_memory() -> int:
    """The most bytes of the host's memory that this process has held."""
    try:
        # On Linux, getrusage would count what the parent held when it started us.
        status = Path("/proc/self/status").read_text(errors="replace")
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
    except (OSError, IndexError):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
