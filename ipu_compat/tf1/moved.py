"""Names that scripts from the time of TensorFlow 1.15 use, and that have since left their modules."""

import collections.abc
import importlib
from typing import Any, Dict, Sequence

from ipu_compat import importer
from ipu_compat.patches import Patches
from pipestages.tfcompat import tf

# Optimizers that scripts define import these.
_RENAMED_MODULES = {
    "tensorflow.python.distribute.distribution_strategy_context": "tensorflow.python.distribute.distribute_lib",
    "tensorflow.python.training.training_ops": "tensorflow.python.ops.gen_training_ops",
}


def restore(patches: Patches) -> None:
    """Put the old names back. Only absent ones are set, so nothing that works changes."""
    for path, names in _former_homes().items():
        module = importlib.import_module(path)
        for name in set(names) - set(vars(module)):
            patches.set(module, name, names[name])
    for old, new in _RENAMED_MODULES.items():
        if not importer.exists(old):
            importer.place(old, importlib.import_module(new), patches)


def _former_homes() -> Dict[str, Dict[str, Any]]:
    return {
        "tensorflow.python.framework.ops": _taken(tf, ["Tensor", "IndexedSlices"]),
        "tensorflow.python.ops.control_flow_ops": _taken(tf, ["Assert", "case", "cond", "switch_case", "while_loop"]),
        "tensorflow.python.pywrap_tensorflow": _taken(tf.train, ["NewCheckpointReader"]),
        "numpy": {kind.__name__: kind for kind in (bool, complex, float, int, object, str)},
        "collections": _taken(collections.abc, ["Callable", "Iterable", "Mapping", "MutableMapping", "Sequence"]),
    }


def _taken(module: Any, names: Sequence[str]) -> Dict[str, Any]:
    return {name: getattr(module, name) for name in names}
