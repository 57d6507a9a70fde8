"""`IPUStrategy`. It is no `tf.distribute.Strategy`: variables stay plain, and the doors see to the replicas."""

import contextlib
from typing import Any, Callable, Iterator, Mapping, Optional, Sequence

from ipu_compat import limits
from ipu_compat.emulation.computation import computation
from ipu_compat.tf2 import scope
from ipu_compat.vendor.strategies import Strategy
from pipestages.tfcompat import tf


class EagerStrategy(Strategy):
    """What each of the vendor's strategies does in TensorFlow 2."""

    _extends_keras = True

    @contextlib.contextmanager
    def scope(self) -> Iterator[Strategy]:
        with scope.entered(scope.Scope(self._ordinal, self._extends_keras)):
            yield self

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Optional[Mapping[str, Any]] = None,
        options: Any = None,
    ) -> Any:
        if tf.executing_eagerly() and not hasattr(fn, "get_concrete_function") and not hasattr(fn, "function_def"):
            limits.refuse(ValueError, "IPUStrategy.run does not support eager execution. Make `fn` a tf.function.")
        with self.scope(), computation() as building:
            building.place(self._ordinal)
            return fn(*args, **(kwargs or {}))

    def distribute_datasets_from_function(self, dataset_fn: Callable[[Any], Any], options: Any = None) -> Any:
        return dataset_fn(tf.distribute.InputContext())

    @property
    def _ordinal(self) -> int:
        return tf.DeviceSpec.from_string(self._device).device_index or 0


class IPUStrategy(EagerStrategy):
    """
    Args:
        ipu_device: the device whose configured IPUs give the number of replicas.
        cpu_device: has no effect.
        enable_dataset_iterators: has no effect, since a `tf.function` can read any iterator.
        enable_keras_extensions: whether a Keras model that is made in the scope gains the vendor's methods.
    """

    def __init__(
        self,
        ipu_device: str = "/device:IPU:0",
        cpu_device: str = "/device:CPU:0",
        enable_dataset_iterators: bool = True,
        enable_keras_extensions: bool = True,
    ) -> None:
        super().__init__(ipu_device)
        self._extends_keras = enable_keras_extensions
