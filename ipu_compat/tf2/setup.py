"""Puts the names and the behaviour of Graphcore's TensorFlow 2 in place."""

import importlib
from typing import Any, Dict, Iterator, List, Sequence

from ipu_compat.patches import Patches
from ipu_compat.symbols import NotSupported, Symbol, refusing
from ipu_compat.tf1 import moved
from ipu_compat.tf2.names import MODEL, Lazy
from pipestages.tfcompat import VERSION, is_eager_outside, tf

_NEEDS_2 = "It belongs to TensorFlow 2: give the launcher --tensorflow 2, or call install(tensorflow=2)."


def for_version_1(symbols: Sequence[Symbol]) -> Iterator[Symbol]:
    """The symbols of a TensorFlow 1 program. Those of TensorFlow 2 import, and say what they need."""
    for symbol in symbols:
        modules = tuple(module for module in symbol.modules if not _is_in_keras(module))
        if modules and isinstance(symbol.value, Lazy):
            yield symbol._replace(modules=modules, value=refusing(symbol.name, f"{symbol.name} cannot run. {_NEEDS_2}"))
        elif modules:
            yield symbol._replace(modules=modules)


def for_version_2(symbols: Sequence[Symbol], patches: Patches) -> List[Symbol]:
    """Make the changes to TensorFlow and Keras, and return the symbols that are left to publish."""
    _require_version_2()
    from ipu_compat.tf2 import eager_names, imports, replicas
    from ipu_compat.tf2.keras import PACKAGE, inner, keras, patching

    left: List[Symbol] = []
    methods: Dict[str, Any] = {}
    for symbol in symbols:
        value = symbol.value.load() if isinstance(symbol.value, Lazy) else eager_names.value_of(symbol)
        if symbol.modules == (MODEL,):
            methods[symbol.name] = value
        else:
            modules = tuple(PACKAGE + one[len("keras") :] if _is_in_keras(one) else one for one in symbol.modules)
            left.append(symbol._replace(modules=modules, value=value))
    patching.extend_models(methods, patches)
    replicas.watch_functions(patches, [keras.optimizers.legacy.Optimizer, inner("optimizers.optimizer").Optimizer])
    imports.redirect(patches)
    moved.restore(patches)
    _keep_autograph_out(patches)
    tf.config.set_soft_device_placement(True)  # the default, unless TensorFlow was first used inside a graph
    return left


def _require_version_2() -> None:
    if VERSION < (2, 13):
        raise NotSupported(f"A program for TensorFlow 2 needs TensorFlow 2.13 or later, not {tf.__version__}.")
    if not is_eager_outside():
        raise NotSupported("A program for TensorFlow 2 runs eagerly. Install it outside every tf.Graph, with eager on.")


def _keep_autograph_out(patches: Patches) -> None:
    """It would rewrite all that a program's `tf.function` calls. The vendor's code is spared, as part of TensorFlow."""
    config = importlib.import_module("tensorflow.python.autograph.core.config")
    ours = tuple(map(config.DoNotConvert, ("ipu_compat", "pipestages")))
    patches.set(config, "CONVERSION_RULES", ours + config.CONVERSION_RULES)


def _is_in_keras(module: str) -> bool:
    return module.partition(".")[0] == "keras"
