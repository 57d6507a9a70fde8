"""What `fit` does around the training itself: the data of each epoch, and Keras' callbacks."""

import itertools
from typing import Any, Dict, Iterator, Optional, Sequence

import numpy as np

from pipestages.base.notices import report_once
from pipestages.base.values import whole_number
from pipestages.compose.keras.data import Data, MicroBatch
from pipestages.compose.keras.versions import Keras

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


def steps_of_each_epoch(data: Data, shuffle: bool, steps: Optional[int], size: int) -> Iterator[Iterator[MicroBatch]]:
    """An epoch is a pass over the data, or the next `steps` steps of `size` micro-batches from repeated passes."""
    passes = (data.micro_batches(shuffle) for _ in itertools.count())
    if steps is None:
        data.require_end()
        return passes
    count, stream = whole_number("steps_per_epoch", steps, 1) * size, _joined(passes)
    return (itertools.islice(stream, count) for _ in itertools.count())


def scores_text(scores: Dict[str, Any]) -> str:
    return ", ".join(f"{name} {np.mean(value):.4g}" for name, value in scores.items())


def _joined(passes: Iterator[Iterator[MicroBatch]]) -> Iterator[MicroBatch]:
    for micro_batches in passes:
        first = next(micro_batches, None)
        if first is None:
            return
        yield first
        yield from micro_batches


class Callbacks:
    """Calls the hooks for training and for epochs. At those times the model holds the current weights."""

    def __init__(self, keras: Keras, model: Any, callbacks: Sequence[Any], epochs: int, verbose: int) -> None:
        self.history = keras.api.callbacks.History()
        self._model, self._callbacks, self._epochs, self._verbose = model, [*callbacks, self.history], epochs, verbose
        self._logs: Dict[str, Any] = {}
        for callback in self._callbacks:
            callback.set_model(model)
            callback.set_params({"epochs": epochs, "verbose": verbose, "steps": None, "metrics": []})
            base = keras.api.callbacks.Callback
            if any(getattr(type(callback), hook) is not getattr(base, hook) for hook in _BATCH_HOOKS):
                report_once(f"{type(callback).__name__} is called for each epoch, but not for each batch.")

    def __enter__(self) -> "Callbacks":
        self._model.stop_training = False
        self._call("on_train_begin", {})
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        if error is None:
            if getattr(self._model.optimizer, "use_ema", False):
                self._model.optimizer.finalize_variable_values(self._model.trainable_weights)
            self._call("on_train_end", self._logs)

    def begin_epoch(self, epoch: int) -> None:
        self._call("on_epoch_begin", epoch, {})

    def end_epoch(self, epoch: int, logs: Dict[str, Any]) -> None:
        if self._verbose:
            print(f"Epoch {epoch + 1}/{self._epochs}: {scores_text(logs)}", flush=True)
        self._logs = logs
        self._call("on_epoch_end", epoch, logs)

    def _call(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(*arguments)
