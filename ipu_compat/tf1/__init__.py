"""What a TensorFlow 1 script assumes, supplied on TensorFlow 2. Importing this loads no TensorFlow."""

import importlib.util
import os
import sys

from ipu_compat.patches import Patches


def prepare(patches: Patches) -> None:
    """Make TensorFlow load legacy Keras, and not Keras 3 as well. Once it is loaded, its choice is left alone."""
    if "tensorflow" not in sys.modules and importlib.util.find_spec("tf_keras") is not None:
        patches.set_item(os.environ, "TF_USE_LEGACY_KERAS", "1")


def apply(patches: Patches) -> None:
    """Switch on graph mode, and give scripts the names of TensorFlow 1."""
    from ipu_compat.tf1 import imports, moved, view
    from pipestages import tfcompat

    if tfcompat.IS_TF1:
        return
    imports.redirect(view.version_1(patches), patches)
    moved.restore(patches)
    behaviour = tfcompat.version_1_behaviour()
    behaviour.__enter__()
    patches.on_undo(lambda: behaviour.__exit__(None, None, None))
