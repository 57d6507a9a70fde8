"""Sets the Keras door against Keras' own `fit` in speed and peak memory, and against `pipeline()` in speed."""

import multiprocessing
import resource
from typing import Iterator, List

import numpy as np

from benchmarks.contenders.processes import EAGER_STEP, KERAS_ACCUMULATING, KERAS_DOOR, KERAS_WHOLE, ON_KERAS_LAYERS
from benchmarks.tables import speed
from benchmarks.workloads import Workload

NAMES = [KERAS_DOOR, ON_KERAS_LAYERS, EAGER_STEP, KERAS_WHOLE, KERAS_ACCUMULATING]
SPEED_HEADER = ["workload", "samples/s"] + [f"against {name}" for name in NAMES[1:]]
MEMORY_HEADER = ["optimizer", "pipelined (MB)", "Keras (MB)", "ratio", "Keras, accumulating (MB)", "ratio"]
_LAYERS, _WIDTH, _MICRO_BATCH, _COUNT = 12, 2048, 8, 8  # 192 MiB of weights


def speed_row(workload: Workload, rounds: int, seconds: float) -> List[str]:
    return speed.row(workload, NAMES, speed.measure(workload, NAMES, rounds, seconds))


def _peak(optimizer: str, way: str) -> float:
    from benchmarks.contenders.keras_fit import PipelinedModel, keras  # here, so that only fresh processes load them

    layers = [keras.layers.Dense(_WIDTH, "tanh", name=f"layer{number}") for number in range(_LAYERS)]
    model = keras.Sequential([keras.Input((_WIDTH,)), *layers])
    model.compile(
        getattr(keras.optimizers, optimizer)(gradient_accumulation_steps=_COUNT if way == "accumulating" else None),
        "mse",
    )
    if way == "pipelined":
        model = PipelinedModel(model, [f"layer{_LAYERS // 2}"])
        model.set_pipelining_options(_COUNT)
    x = np.ones((4 * _COUNT * _MICRO_BATCH, _WIDTH), np.float32)
    model.fit(x, x, batch_size=_MICRO_BATCH, verbose=0)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def memory_rows() -> Iterator[List[str]]:
    """The peak resident size of a fresh process that fits for four steps."""
    for optimizer in ("SGD", "Adam"):
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            ours, *others = (pool.apply(_peak, (optimizer, way)) for way in ("pipelined", "plain", "accumulating"))
        yield [optimizer, f"{ours:,.0f}"] + [text for peak in others for text in (f"{peak:,.0f}", f"{ours / peak:.2f}")]
