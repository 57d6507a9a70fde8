"""Takes the place of Keras' step functions. Keras' own loops call one for each execution, and count as the vendor does.

steps_per_execution=4, two micro-batches for each update, two replicas:

the dataset       0 1   2 3   4 5   6 7     (replica 0, replica 1)
Keras' step       0     1     2     3
updates         [           ][          ]
callbacks       [                       ]
"""

import contextlib
import itertools
import math
from typing import Any, Callable, Iterator, List, Optional, Tuple

from ipu_compat import limits
from ipu_compat.emulation import system
from ipu_compat.emulation.computation import computation
from ipu_compat.symbols import NotSupported
from ipu_compat.tf2.keras.extension import Extension, Layout
from ipu_compat.tf2.keras.own_steps import OwnStep
from ipu_compat.tf2.steps import dense, door_options
from pipestages.base.overriding import attributes
from pipestages.compose.keras.runs import Runner, Setting
from pipestages.compose.keras.stages import Division
from pipestages.compose.keras.tasks import Mode
from pipestages.compose.keras.versions import keras_of
from pipestages.eager.options import COUNT, INFERENCE_COUNT
from pipestages.tfcompat import nest, tf

_ONE_STAGE = Division([["model"]], [])

Step = Callable[[List[Any]], Any]


class Execution:
    """
    Args:
        stock: Keras' own function, which is right for a model with no stages, accumulation or replicas.
    """

    def __init__(self, model: Any, extension: Extension, mode: Mode, stock: Callable[[Any], Any]) -> None:
        self._model, self._extension, self._mode, self._stock = model, extension, mode, stock
        self._keras = keras_of(model)
        self._runner = Runner(self._keras, model)
        self._step: Tuple[Any, Optional[Step]] = (None, None)

    def __call__(self, iterator: Iterator[Any]) -> Any:
        layout = self._extension.layout or self._extension.settle(None)
        steps = self._keras.repeats(self._model)
        count = self._count(layout, steps)
        if layout.replicas == 1 and layout.division is None and (count == 1 or self._mode is not Mode.FIT):
            with computation(1):
                return self._stock(iterator)
        step, elements = self._step_for(layout, count), itertools.islice(iterator, steps * layout.replicas)
        results: List[Any] = []
        # An execution may be a whole epoch, so only one update's data is held at a time.
        for taken in iter(lambda: list(itertools.islice(elements, count * layout.replicas)), []):
            results[len(results) if self._mode is Mode.PREDICT else 0 :] = [step(taken)]
        if not results:
            raise StopIteration  # which is how Keras learns of the end
        return results[0] if len(results) == 1 else nest.map_structure(lambda *parts: tf.concat(parts, 0), *results)

    def check(self) -> None:
        """At the start of a loop."""
        layout, steps = self._extension.layout, self._keras.repeats(self._model)
        if self._model.run_eagerly:
            limits.refuse(ValueError, "run_eagerly is not supported in an IPUStrategy's scope.")
        if layout is None or self._mode is not Mode.FIT:
            return
        if layout.division and self._extension.has_own("train_step"):
            raise NotSupported(
                f"{type(self._model).__name__} has a train_step of its own, which a pipeline cannot follow, on an IPU "
                "or here. Override compute_loss instead, or leave the model without stages."
            )
        if layout.division and layout.accumulation.count is None:
            raise ValueError(f"The model is pipelined, so training needs set_pipelining_options({COUNT}=...).")
        if steps % (layout.accumulation.count or 1):
            raise RuntimeError(
                f"steps_per_execution is {steps}, but it must be a multiple of {COUNT}, which is "
                f"{layout.accumulation.count}. Give compile() such a steps_per_execution."
            )

    def _count(self, layout: Layout, steps: int) -> int:
        count = layout.accumulation.count
        return count or 1 if self._mode is Mode.FIT else math.gcd(count or INFERENCE_COUNT, steps)

    def _step_for(self, layout: Layout, count: int) -> Step:
        key = layout, count, system.summary().recompute, system.batch_norm_replicas()
        if self._step[1] is None or self._step[0] != key:
            if self._extension.has_own(f"{self._mode.value}_step"):
                step: Step = OwnStep(self._model, self._mode, layout)
            else:
                step = self._door_step(layout, count)
            self._step = key, step
            return step
        return self._step[1]

    def _door_step(self, layout: Layout, count: int) -> Step:
        options = door_options(count, layout.replicas, **layout.accumulation.keywords)
        setting, model = Setting(layout.division or _ONE_STAGE, options), self._model

        def step(taken: List[Any]) -> Any:
            expected = self._extension.expected_steps and self._extension.expected_steps // count
            with computation(layout.replicas), contextlib.ExitStack() as changes:
                if self._mode is Mode.FIT:
                    changes.enter_context(_vendor_gradients(model, layout.accumulation.scale(layout.replicas)))
                return self._runner.step(self._mode, setting, self._keras.batch(model, taken), expected)

        return step


@contextlib.contextmanager
def _vendor_gradients(model: Any, scale: float) -> Iterator[None]:
    """Keras logs the loss within `compute_loss`, so scaling its result changes only the gradients."""
    compute, apply = model.compute_loss, model.optimizer.apply_gradients

    def scaled(*args: Any, **kwargs: Any) -> Any:
        loss = compute(*args, **kwargs)
        return loss if loss is None or scale == 1 else loss * scale

    with attributes(model, compute_loss=scaled), attributes(model.optimizer, apply_gradients=lambda p: apply(dense(p))):
        yield
