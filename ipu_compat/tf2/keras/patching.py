"""Every change to Keras' own classes. A model that was made outside a strategy's scope behaves as before."""

import functools
from typing import Any, Callable, Mapping, Optional

from ipu_compat import limits
from ipu_compat.patches import Patches
from ipu_compat.tf2 import scope
from ipu_compat.tf2.keras import inner, keras, marks
from ipu_compat.tf2.keras.executions import Execution
from ipu_compat.tf2.keras.extension import ATTRIBUTE, CONFIG_KEY, Extension, extension_of
from pipestages.base.notices import report_once
from pipestages.compose.keras.tasks import Mode
from pipestages.tfcompat import nest, tf

_data = inner("engine.data_adapter")


def extend_models(methods: Mapping[str, Callable[..., Any]], patches: Patches) -> None:
    def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets Keras' function, and then that function's arguments."""
        entry = vars(owner)[name]
        stock = getattr(entry, "__func__", entry)
        wrapped = functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs))
        patches.set(owner, name, classmethod(wrapped) if isinstance(entry, classmethod) else wrapped)

    for name, method in methods.items():
        patches.set(keras.Model, name, _Method(name, method))
    for kind in (keras.layers.Layer, inner("engine.node").Node):
        wrap(kind, "__init__", _marking)
    for mode in Mode:
        wrap(keras.Model, f"make_{mode.value}_function", functools.partial(_make_function, mode))
    wrap(_data, "get_data_handler", _data_handler)
    for kind in (inner("engine.functional").Functional, keras.Sequential):
        wrap(kind, "get_config", _get_config)
    for kind in (keras.Model, keras.Sequential):
        wrap(kind, "from_config", _from_config)
    wrap(inner("saving.legacy.saved_model.load").KerasObjectLoader, "_revive_graph_network", _revive)


class _Method:
    """A method that only an extended model has."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function = name, function

    def __get__(self, model: Any, kind: Any = None) -> Any:
        if model is None:
            return self
        if extension_of(model) is None:
            raise AttributeError(f"Only a model that was made in an IPUStrategy's scope has {self._name}.")
        return functools.partial(self._function, extension_of(model))


def _marking(stock: Any, made: Any, *args: Any, **kwargs: Any) -> None:
    stock(made, *args, **kwargs)
    marks.mark(made)
    strategy = scope.current()
    if isinstance(made, keras.Model) and strategy and strategy.extends_keras:
        vars(made).setdefault(ATTRIBUTE, Extension(made, strategy.ordinal))  # loading initialises a model twice


def _make_function(mode: Mode, stock: Any, model: Any, force: bool = False) -> Any:
    function, extension = stock(model, force), extension_of(model)
    if extension is None:
        return function
    if not isinstance(function, Execution):
        function = vars(model)[f"{mode.value}_function"] = Execution(model, extension, mode, function)
    function.check()
    return function


def _data_handler(stock: Any, *args: Any, **kwargs: Any) -> Any:
    return stock(*args, **kwargs) if extension_of(kwargs["model"]) is None else _DataHandler(*args, **kwargs)


class _DataHandler(_data.DataHandler):  # type: ignore[name-defined]
    """Has Keras count the steps of one replica."""

    def _infer_steps(self, steps: Optional[int], dataset: Any) -> Optional[int]:
        extension, total = extension_of(self._model), super()._infer_steps(steps, dataset)
        assert extension is not None
        inputs = keras.utils.unpack_x_y_sample_weight(dataset.element_spec)[0]
        replicas = extension.settle(nest.map_structure(_with_any_batch_size, inputs)).replicas
        if not total:
            return total
        own, left = divmod(total, replicas)
        if not own:
            raise ValueError(f"There are {total} steps, which is too few to give each of the {replicas} replicas one.")
        if left:
            report_once(f"{total} steps do not divide among {replicas} replicas. As on IPUs, {left} are dropped.")
        at_once = int(self._steps_per_execution.numpy())
        if own > at_once and own % at_once:
            message = f"Each replica has {own} steps, which must be a multiple of steps_per_execution, {at_once}."
            limits.refuse(ValueError, message)
        extension.expected_steps = own * (self._epochs - self._initial_epoch)
        return own


def _with_any_batch_size(spec: Any) -> Any:
    is_batch = isinstance(spec, tf.TensorSpec) and spec.shape.rank
    return tf.TensorSpec([None, *spec.shape[1:]], spec.dtype) if is_batch else spec


def _get_config(stock: Any, model: Any) -> Any:
    """Keras ignores the extra key, so the model also loads where `ipu_compat` is absent."""
    config, extension = stock(model), extension_of(model)
    own = extension.config() if extension and "layers" in config else {}
    return {**config, CONFIG_KEY: own} if own else config


def _from_config(stock: Any, kind: type, config: Any, *args: Any, **kwargs: Any) -> Any:
    if not (isinstance(config, dict) and CONFIG_KEY in config):
        return stock(kind, config, *args, **kwargs)
    rest = {key: value for key, value in config.items() if key != CONFIG_KEY}
    return _restored(stock(kind, rest, *args, **kwargs), config)


def _revive(stock: Any, loader: Any, identifier: Any, metadata: Any, node_id: int) -> Any:
    """A SavedModel's layers are added to an empty model."""
    model = stock(loader, identifier, metadata, node_id)
    return None if model is None else _restored(model, metadata["config"])


def _restored(model: Any, config: Mapping[str, Any]) -> Any:
    extension = extension_of(model)
    if extension and CONFIG_KEY in config:
        extension.restore(config[CONFIG_KEY])
    return model
