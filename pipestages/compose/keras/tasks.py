"""What a Keras model does with a micro-batch in each mode, as a task for the eager door."""

import enum
from typing import Any, List, Optional

from pipestages.compose.keras.stages import Division, Moves
from pipestages.compose.keras.versions import Keras
from pipestages.compose.keras.watching import Watch
from pipestages.eager.task import Head, Task, Training
from pipestages.errors import UserError
from pipestages.tfcompat import tf


class Mode(enum.Enum):
    """The values are Keras' words, as in `train_step` and `on_test_begin`."""

    FIT = "train"
    EVALUATE = "test"
    PREDICT = "predict"


class ModelTask:
    """A micro-batch is (x, y, sample weights). The first stage calls the whole model, and its ops then move on.

    Attributes:
        watch: of the latest call.
    """

    def __init__(self, keras: Keras, model: Any, division: Division, mode: Mode) -> None:
        self._keras, self._model, self._division, self._mode = keras, model, division, mode

    def task(self, whole_batch: bool = True) -> Task:
        stages = [self.model] + [_passing_on(group[0]) for group in self._division.groups[1:]]
        training = Training(self._trained, self._model.optimizer) if self._mode is Mode.FIT else None
        return Task(stages, self.head, training, self.moves, whole_batch)

    def model(self, micro_batch: Any) -> Any:
        self.watch = Watch()
        with self.watch.over(self._division.layers):
            return self._keras.call(self._model, micro_batch[0], self._mode is Mode.FIT)

    def head(self, micro_batch: Any, predicted: Any) -> Head:
        if self._mode is Mode.PREDICT:
            return Head(outputs=predicted)
        x, y, weights = micro_batch
        loss = self._keras.loss(self._model, x, y, predicted, weights, self._mode is Mode.FIT)
        if loss is None:
            raise UserError("The model has no loss. Give compile() one, and the data its targets.")
        loss = loss if loss.shape.rank == 0 else tf.reduce_sum(loss)  # as a tape differentiates it
        return Head(loss, summary=self._keras.logs(self._model, x, y, predicted, weights))

    def moves(self) -> Moves:
        return self._division.moves(self.watch)

    def _trained(self, _: Optional[Any] = None) -> List[Any]:
        weights = list({id(weight): weight for weight in self._model.trainable_weights}.values())
        if not weights:
            raise UserError("The model has no trainable weights.")
        return weights


def _passing_on(name: str) -> Any:
    def stage(value: Any) -> Any:
        return value

    stage.__name__ = f"from {name}"
    return stage
