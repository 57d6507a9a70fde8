"""Which TensorFlow a script gets, and what it finds in version 2."""

import builtins
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ipu_compat
from ipu_compat.launcher import main
from ipu_compat.symbols import NotSupported
from ipu_compat.tf2.detection import choose
from pipestages.tfcompat import IS_TF1
from tests.ipu_compat.test_launcher import folder  # noqa: F401

ROOT = Path(__file__).resolve().parents[3]
STRATEGY = "from tensorflow.python import ipu\nipu.ipu_strategy.IPUStrategy()\n"
REPORT = "import tensorflow as tf\nprint(tf.executing_eagerly())\n"


@pytest.mark.parametrize(
    "files, version, reason",
    [
        ({"main": STRATEGY}, 2, "main.py uses IPUStrategy"),
        ({"main": STRATEGY + "tf.compat.v1.Session(); requests.Session()"}, 2, "IPUStrategy"),
        ({"main": STRATEGY + "tf.disable_v2_behavior()"}, 1, "disable_v2_behavior"),
        ({"main": "import a\ntf.Session()", "a": STRATEGY}, 1, "main.py uses Session"),
        ({"main": "import a, p.b", "a": "tf.Session()", "p/b": "from . import c", "p/c": STRATEGY}, 2, "c.py"),
        (
            {"main": "from p import b", "p/__init__": "import main", "p/b": "m.compile(steps_per_execution=2)"},
            2,
            "b.py",
        ),
        ({"main": "import a\nset_up(jit_compile=True)", "a": "from ipu import ipu_compiler"}, 1, "ipu_compiler"),
        ({"main": "# IPUStrategy\n'IPUStrategy'", "unused": STRATEGY}, 1, "nothing in it"),
        (
            {"main": "from ....... import x\nimport a\nimport " + "x" * 300, "a": "print 'IPUStrategy"},
            1,
            "nothing in it",
        ),
    ],
)
def test_the_text_decides(tmp_path, files, version, reason):
    (tmp_path / "p").mkdir()
    for name, text in files.items():
        (tmp_path / f"{name}.py").write_text(text)
    choice = choose(tmp_path / "main.py", tmp_path)
    assert choice.version == version and reason in choice.reason


@pytest.mark.parametrize(
    "text, command, version",
    [
        (STRATEGY, ["project/__main__.py"], 2),
        (STRATEGY, ["project"], 2),
        (STRATEGY, ["-m", "project"], 2),
        ("", ["project"], 1),
        ("", ["--tensorflow", "2", "project"], 2),
        ("dict(steps_per_execution=1)\n", ["--tensorflow=1", "project"], 1),
    ],
)
def test_the_launcher_says_what_it_chose(folder, capsys, monkeypatch, text, command, version):  # noqa: F811
    monkeypatch.setattr(sys, "path_importer_cache", {})  # which knows "project" from the last test's folder
    (folder / "project").mkdir()
    (folder / "project" / "__main__.py").write_text(text + REPORT)
    if IS_TF1 and version == 2:
        with pytest.raises(SystemExit, match="2"):
            main(command)
        assert "needs TensorFlow 2.13 or later" in capsys.readouterr().err
        return
    main(command)
    printed = capsys.readouterr()
    assert printed.out == f"{version == 2}\n" and f"running a TensorFlow {version} program, since" in printed.err


def test_in_version_1_the_names_of_2_name_the_flag():
    with ipu_compat.installed(), pytest.raises(NotSupported, match="--tensorflow 2"):
        exec(STRATEGY, {"__name__": "script"})


def test_the_old_spellings_of_keras_lead_to_one_keras(vendor):
    import tensorflow.compat.v2 as tf
    import tensorflow.keras.backend as backend
    from keras.engine.base_layer import Layer
    from keras.ipu import PipelineStage
    from keras.optimizer_v2.optimizer_v2 import OptimizerV2
    from tensorflow.keras.layers import Dense
    from tensorflow.keras.mixed_precision import experimental
    from tensorflow.python import keras
    from tensorflow.python.keras.utils import tf_utils, to_categorical

    assert issubclass(Dense, Layer) and keras.Model is tf.keras.Model and PipelineStage is keras.ipu.PipelineStage
    assert isinstance(tf.optimizers.Adam(lr=0.5, decay=0.1), OptimizerV2) and backend.floatx() == "float32"
    assert tf_utils.sync_to_numpy_or_python_type(to_categorical([1])).tolist() == [[0, 1]]
    assert experimental.Policy("mixed_float16").compute_dtype == "float16"
    starred = {"__name__": "script"}
    exec("from tensorflow.keras.layers import *", starred)
    assert starred["Dense"] is Dense
    with pytest.raises(ImportError, match="absent"):
        import keras.layers.absent


def test_uninstalling_restores_keras(vendor):
    kind, importing = vendor.keras.Model, builtins.__import__
    ipu_compat.uninstall()
    assert builtins.__import__ is not importing and not hasattr(kind, "set_pipelining_options")
    assert [name for name in sys.modules if name.endswith("keras.ipu")] == []


@pytest.mark.exhaustive
@pytest.mark.skipif(IS_TF1, reason="the example is for TensorFlow 2")
def test_the_unet_example_learns(tmp_path):
    mask = np.kron(np.random.RandomState(0).rand(16, 16) < 0.3, np.ones((16, 16)))
    for part, pixels in [("images", 20 + 200 * mask), ("masks", 255 * mask)]:
        (tmp_path / part).mkdir()
        for number in range(5):
            Image.fromarray(pixels.astype("uint8")).save(tmp_path / part / f"{number}.png")
    command = [sys.executable, "-m", "ipu_compat", str(ROOT / "examples" / "unet_ipu.py"), str(tmp_path)]
    printed = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(ROOT)}, timeout=600)
    assert float(printed.split()[-1]) > 0.8
