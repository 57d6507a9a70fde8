"""The module that a script gets for `tensorflow`: `compat.v1`, with the parts that TensorFlow 2 has lost."""

import importlib
import importlib.util
import sys
import types
from typing import Any, List

from ipu_compat import importer
from ipu_compat.patches import Patches
from ipu_compat.symbols import Support, Symbol
from ipu_compat.tf1 import contrib, estimator
from pipestages.tfcompat import VERSION, tf

_KERAS = "tf_keras.api._v1.keras"
_LEGACY = _KERAS + ".__internal__.legacy"


class View(types.ModuleType):
    """A module with some names replaced. The others are looked up at each use, so patches to them show."""

    def __init__(self, name: str, module: Any, **replaced: Any) -> None:
        super().__init__(name)
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __dir__(self) -> List[str]:
        return sorted({*dir(self._module), *vars(self)})


class _MissingKeras(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise ImportError(
            f"{self.__name__}.{name} of TensorFlow 1 needs legacy Keras, which TensorFlow {tf.__version__} does not "
            "include. Install it with: pip install 'pipestages[compat]'"
        )


def lost_symbols() -> List[Symbol]:
    """What is supplied of the packages that this TensorFlow no longer has."""
    lost = {**contrib.MODULES, **({} if estimator.IS_STOCK else estimator.MODULES)}
    return [
        Symbol((path,), name, Support.REFUSED, value, estimator.NO_ESTIMATOR)
        if value is estimator.Estimator
        else Symbol((path,), name, Support.SUPPORTED, value, "")
        for path, names in lost.items()
        for name, value in names.items()
    ]


def version_1(patches: Patches) -> View:
    """Build the view. TensorFlow's own modules keep their names, so that libraries see what they expect."""
    real = sys.modules["tensorflow"]
    importer.publish(lost_symbols(), {}, patches)
    top = View("tensorflow", tf, contrib=real.contrib, **({} if estimator.IS_STOCK else {"estimator": real.estimator}))
    inner = {name: importlib.import_module(f"tensorflow.{name}") for name in ("python", "core", "compiler")}
    vars(top).update(inner, compat=View("tensorflow.compat", real.compat, v1=top))
    if VERSION >= (2, 16):
        vars(top).update(
            keras=_legacy_keras("tf.keras", _KERAS),
            layers=_legacy_keras("tf.layers", _LEGACY + ".layers"),
            nn=View("tensorflow.nn", tf.nn, rnn_cell=_legacy_keras("tf.nn.rnn_cell", _LEGACY + ".rnn_cell")),
        )
    return top


def _legacy_keras(name: str, home: str) -> types.ModuleType:
    """A module of `tf-keras`. Keras 3 ignores variable scopes and collections, and names its weights differently."""
    return _MissingKeras(name) if importlib.util.find_spec("tf_keras") is None else importlib.import_module(home)
