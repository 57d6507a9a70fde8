"""Makes a variable keep its value elsewhere, while its name, its shape and its entry in checkpoints stay."""

import contextlib
import threading
from typing import Any, Iterator, Optional, Sequence

from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.training.saving.saveable_object import SaveableObject, SaveSpec

from pipestages.tfcompat import tf

_thread = threading.local()


class Redirected(ResourceVariable, SaveableObject):
    """A variable whose own handle holds nothing. A `tf.train.Saver` takes it as it is, for it says how to save it.

    Attributes:
        store: has `read()`, `assign(value)` and `is_initialized()`.
    """

    store: Any

    def _read_variable_op(self, *arguments: Any, **keywords: Any) -> tf.Tensor:
        return super()._read_variable_op(*arguments, **keywords) if _uses_handles() else self.store.read()

    def sparse_read(self, indices: Any, name: Optional[str] = None) -> tf.Tensor:
        return super().sparse_read(indices, name) if _uses_handles() else tf.gather(self.store.read(), indices)

    def is_initialized(self, name: Optional[str] = None) -> tf.Tensor:
        return self.store.is_initialized()

    def assign(self, value: Any, use_locking: Any = None, name: Optional[str] = None, read_value: bool = True) -> Any:
        if _uses_handles():
            return super().assign(value, use_locking, name, read_value)
        value = tf.convert_to_tensor(value, self.dtype)
        self.shape.assert_is_compatible_with(value.shape)
        assigned = self.store.assign(value)
        with tf.control_dependencies([assigned]):
            return self.store.read() if read_value else assigned

    def assign_add(self, delta: Any, *arguments: Any, **keywords: Any) -> Any:
        if _uses_handles():
            return super().assign_add(delta, *arguments, **keywords)
        return self.assign(self.store.read() + delta, *arguments, **keywords)

    def assign_sub(self, delta: Any, *arguments: Any, **keywords: Any) -> Any:
        if _uses_handles():
            return super().assign_sub(delta, *arguments, **keywords)
        return self.assign(self.store.read() - delta, *arguments, **keywords)

    def load(self, value: Any, session: Optional[tf.Session] = None) -> None:
        (session or tf.get_default_session()).run(self._load, {self._loaded: value})

    def restore(self, restored_tensors: Sequence[tf.Tensor], restored_shapes: Any) -> tf.Operation:
        return self.store.assign(restored_tensors[0])


def can_redirect(variable: tf.Variable) -> bool:
    return type(variable) in (ResourceVariable, Redirected)


def redirect(variable: tf.Variable, store: Any, initializer: tf.Operation) -> None:
    """Changes the object itself, because optimizers and collections already hold it."""
    variable.__class__ = Redirected
    variable.store, variable._initializer_op, variable._graph_element = store, initializer, store.read()
    variable._loaded = tf.placeholder(variable.dtype, variable.shape)
    variable._load = store.assign(variable._loaded)
    variable.specs = [SaveSpec(variable._graph_element, "", variable.op.name)]


@contextlib.contextmanager
def using_handles() -> Iterator[None]:
    """Inside, redirected variables make the ops of plain ones, for a caller who rewrites those."""
    _thread.uses_handles = True
    try:
        yield
    finally:
        _thread.uses_handles = False


def _uses_handles() -> bool:
    return getattr(_thread, "uses_handles", False)
