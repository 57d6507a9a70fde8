"""Runs one of a Keras model's own methods with pipelined steps."""

import contextlib
import functools
from typing import Any, Dict, List, NamedTuple, Optional, Tuple

from pipestages.base.notices import report_once
from pipestages.compose.keras.driving import Steps, relay
from pipestages.compose.keras.saving import guarded
from pipestages.compose.keras.stages import Division
from pipestages.compose.keras.tasks import Mode, ModelTask
from pipestages.compose.keras.versions import Keras
from pipestages.eager.batches import Batch, divided
from pipestages.eager.options import COUNT, Options
from pipestages.eager.programs import Programs
from pipestages.errors import UserError
from pipestages.tfcompat import tf

_METHODS = {Mode.FIT: "fit", Mode.EVALUATE: "evaluate", Mode.PREDICT: "predict"}


class Setting(NamedTuple):
    """How a model is to be pipelined."""

    division: Division
    options: Options


class _Taken(Exception):
    """Ends a loop of Keras' at its first batch."""


class Runner:
    """Keeps each mode's pipelines until something changes that they were made from, since building takes seconds."""

    def __init__(self, keras: Keras, model: Any) -> None:
        self._keras, self._model = keras, model
        self._programs: Dict[Mode, Tuple[List[Any], Programs]] = {}

    def loop(self, mode: Mode, setting: Setting, arguments: Dict[str, Any]) -> Any:
        """`fit`, `evaluate` or `predict`, with Keras' own arguments."""
        keras, model, options = self._keras, self._model, setting.options
        validates = mode is Mode.FIT and (arguments.get("validation_split") or arguments["validation_data"] is not None)
        modes = [mode, Mode.EVALUATE] if validates else [mode]
        self._check(modes, options)
        _refuse_endless(arguments)
        size, repeats = options.step_size, max(options.repeats, keras.repeats(model))
        steps = {one.value: Steps(self._stepper(one, setting), one is Mode.PREDICT, size, repeats) for one in modes}
        given, verbose = arguments.get("callbacks"), arguments["verbose"]
        given = list(getattr(given, "callbacks", given) or ())

        def make_list(params: Dict[str, Any]) -> Any:
            return keras.callback_list(model, given, dict(params, verbose=verbose), mode is Mode.FIT)

        counts = {
            name: arguments[name] * size for name in ("steps_per_epoch", "validation_steps") if arguments.get(name)
        }
        validated = functools.partial(keras.validation_length, model, counts.get("validation_steps"))
        callback = relay(keras.api.callbacks.Callback, steps, make_list, validated)
        arguments = keras.loop_arguments(model, {**arguments, **counts, "callbacks": [callback]}, steps)
        with keras.driven_by(model, steps), guarded(keras.api, model, given if mode is Mode.FIT else ()):
            result = getattr(model, _METHODS[mode])(**arguments)
        return keras.history(model, callback.callbacks) if mode is Mode.FIT else result

    def on_batch(self, mode: Mode, setting: Setting, *arguments: Any, **keywords: Any) -> Any:
        """`train_on_batch` or one of its like, whose batch is a whole step."""
        self._check([mode], setting.options)

        def step(whole: Any) -> Any:
            return self.step(mode, setting, divided(self._keras.as_tensors(whole), setting.options.step_size))

        with self._keras.on_one_batch(self._model, mode.value, step):
            return getattr(self._model, f"{mode.value}_on_batch")(*arguments, **keywords)

    def step(self, mode: Mode, setting: Setting, batch: Batch, expected: Optional[int] = None) -> Any:
        return self._step(mode, self._programs_for(mode, setting, expected), batch)

    def first_micro_batch(self, **data: Any) -> Any:
        """As Keras would hand it to the model."""
        self._keras.check_supported(self._model)
        taken: List[Any] = []

        def take(micro_batches: List[Any], _: Steps) -> None:
            taken.extend(micro_batches)
            raise _Taken

        steps = {"test": Steps(take, False, 1, 1)}
        arguments = self._keras.loop_arguments(self._model, dict(data, verbose=0, steps=None), steps)
        with self._keras.driven_by(self._model, steps), contextlib.suppress(_Taken):
            self._model.evaluate(**arguments)
        if not taken:
            raise UserError("The data has no examples.")
        return taken[0]

    def _stepper(self, mode: Mode, setting: Setting) -> Any:
        # Not before the first step, when Keras has put the layers in the state in which they were compiled.
        programs = functools.lru_cache(1)(lambda expected: self._programs_for(mode, setting, expected))
        return lambda taken, steps: self._step(mode, programs(steps.expected), self._keras.batch(self._model, taken))

    def _step(self, mode: Mode, programs: Programs, batch: Batch) -> Any:
        if not programs.has_built(batch):
            with self._keras.leaving_no_trace(self._model):
                programs.program(batch)
        return self._keras.step(self._model, mode.value, programs, batch)

    def _programs_for(self, mode: Mode, setting: Setting, expected: Optional[int]) -> Programs:
        model, options = self._model, setting.options
        made_from = [*setting, self._keras.compilation(model), getattr(model, "optimizer", None), *model.layers]
        made_from += model.trainable_weights if model.built else []
        if list(map(id, self._programs.get(mode, [[]])[0])) != list(map(id, made_from)):
            self._programs.pop(mode, None)  # its buffers go first
            task = ModelTask(self._keras, model, setting.division, mode).task(whole_batch=options.count is not None)
            self._programs[mode] = made_from, Programs(task, options.or_else({"expected_steps": expected}))
        return self._programs[mode][1]

    def _check(self, modes: List[Mode], options: Options) -> None:
        model = self._model
        self._keras.check_supported(model)
        options.require_engine()
        if Mode.FIT in modes:
            require_count(options)
        for step in (f"{mode.value}_step" for mode in modes):
            if getattr(type(model), step, None) is not getattr(self._keras.api.Model, step, None):
                raise UserError(
                    f"{type(model).__name__} has a {step} of its own, which a pipeline cannot follow. Override "
                    "compute_loss or compute_metrics instead, or write the loop with pipestages.PipelinedStep."
                )
        if getattr(model, "run_eagerly", False):
            report_once("run_eagerly has no effect: a pipelined step is always traced.")


def require_count(options: Options) -> int:
    if options.count is None:
        raise UserError(f"Say how many micro-batches make a step: set_pipelining_options({COUNT}=...).")
    return options.count


def _refuse_endless(arguments: Dict[str, Any]) -> None:
    """Keras 3 would never return."""
    own = "steps" if "steps" in arguments else "steps_per_epoch"
    for data, limit in (("x", own), ("validation_data", "validation_steps")):
        dataset, counting = arguments.get(data), tf.data.experimental
        is_open = hasattr(dataset, "element_spec") and tf.executing_eagerly() and not arguments.get(limit)
        if is_open and counting.cardinality(dataset) == counting.INFINITE_CARDINALITY:
            raise UserError(f"The dataset in {data} never ends. Leave out its repeat(), or give {limit}.")
