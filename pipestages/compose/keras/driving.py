"""Lets Keras' own loops, which count micro-batches, drive a pipeline, whose callbacks count steps.

Keras calls its step function once for each batch. The first call of a step takes all its micro-batches from the
iterator and runs them. The others find their work done, and the user's callbacks do not hear of them.

    Keras' batch      0   1   2   3   4   5   6
    the pipeline    [ 0   1   2   3 ][ 4   5   6 ]
    callbacks         0                1
"""

import functools
import itertools
import sys
from typing import Any, Callable, Dict, Iterator, List, Mapping, Optional, Sequence

from pipestages.tfcompat import nest, tf

_RUN_HOOKS = ["on_epoch_begin", "on_epoch_end"]
_RUN_HOOKS += [f"on_{mode}_{edge}" for mode in ("train", "test", "predict") for edge in ("begin", "end")]


class Steps:
    """Takes the place of one of a model's step functions.

    Args:
        run: makes one step from a list of micro-batches, and returns its logs or its predictions.
        size: the micro-batches of a step.
        repeats: the steps between two calls of the batch callbacks.

    Attributes:
        ahead: how many of Keras' next calls are for micro-batches that have run.
        made: the steps of the latest call that ran any.
        left: the micro-batches that Keras will still ask for in this epoch, if it knows. Its iterator may have more.
        expected: the steps of the whole run, if Keras knows.
    """

    def __init__(self, run: Callable[[List[Any], "Steps"], Any], predicts: bool, size: int, repeats: int) -> None:
        self.run, self._predicts, self.size, self.repeats = run, predicts, size, repeats
        self.ahead = self.made = 0
        self.left: Optional[int] = None
        self.expected: Optional[int] = None
        self._last: Any = None

    def __call__(self, iterator: Iterator[Any]) -> Any:
        if self.ahead:
            self.ahead -= 1
            return nest.map_structure(lambda output: output[:0], self._last) if self._predicts else self._last
        taken = self._take(iterator)
        self.ahead = len(taken) - 1
        return self.of(taken)

    def at_once(self, micro_batches: Sequence[Any]) -> Any:
        """For a loop that has gathered the micro-batches itself."""
        return self.of(self._take(iter(micro_batches)))

    def of(self, taken: List[Any]) -> Any:
        results = [self.run(taken[first : first + self.size], self) for first in range(0, len(taken), self.size)]
        self.made, self._last = len(results), results[-1]
        if self._predicts and len(results) > 1:
            self._last = nest.map_structure(lambda *parts: tf.concat(parts, 0), *results)
        return self._last

    def _take(self, iterator: Iterator[Any]) -> List[Any]:
        most, self.left = min(self.size * self.repeats, self.left or sys.maxsize), None
        taken = list(itertools.islice(iterator, int(most)))
        if not taken:
            raise StopIteration  # which is how Keras learns of the end
        return taken


def relay(
    base: type,
    steps: Mapping[str, Steps],
    make_list: Callable[[Dict[str, Any]], Any],
    validated: Callable[[], Optional[int]],
) -> Any:
    """The one callback that Keras gets. It passes each hook on to the user's, with batches counted as steps.

    Args:
        base: Keras' `Callback`.
        steps: by Keras' word for the mode. The first is the run's own, and a second its validation's.
        make_list: makes the user's `CallbackList` from its parameters.
        validated: the number of micro-batches that the validation has, if Keras knows.
    """
    main = next(iter(steps.values()))

    class Relay(base):
        def set_params(self, params: Dict[str, Any]) -> None:
            self.total = params.get("steps")
            count = self.total and -(-self.total // main.size)
            main.expected = count and count * (params.get("epochs") or 1)
            self.callbacks = make_list({**params, "steps": count})

        def forward(self, hook: str, *arguments: Any, **keywords: Any) -> None:
            getattr(self.callbacks, hook)(*arguments, **keywords)

        def begin(self, mode: str, batch: int, logs: Any = None) -> None:
            own = steps[mode]
            own.ahead = own.ahead if batch else 0  # a callback may have ended the last epoch in mid-step
            total = self.total if own is main else validated()
            own.left, self.begun = max((total or 0) - batch, 0), None if own.ahead else batch // own.size
            if self.begun is not None:
                self.forward(f"on_{mode}_batch_begin", self.begun, logs)

        def end(self, mode: str, _: int, logs: Any = None) -> None:
            if self.begun is not None:
                self.forward(f"on_{mode}_batch_end", self.begun + steps[mode].made - 1, logs)

    for hook in _RUN_HOOKS:
        setattr(Relay, hook, functools.partialmethod(Relay.forward, hook))
    for mode in steps:
        setattr(Relay, f"on_{mode}_batch_begin", functools.partialmethod(Relay.begin, mode))
        setattr(Relay, f"on_{mode}_batch_end", functools.partialmethod(Relay.end, mode))
    made = Relay()
    made._supports_tf_logs = True  # the user's list converts them if it has to
    return made
