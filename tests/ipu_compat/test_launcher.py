"""`python -m ipu_compat`."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ipu_compat
from ipu_compat.launcher import main
from pipestages.tfcompat import tf
from tests.ipu_compat.programs import needs_keras, plain_training

HERE = Path(__file__).resolve().parent
REPORT = """
import json, sys
from tensorflow.python import ipu
from ipu_compat import limits
ipus = ipu.utils.get_num_of_ipus_in_device("/device:IPU:0")
print(json.dumps([__name__, sys.argv[1:], sys.path[0], limits.enforced, ipus]))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, in a process that forgets what the launcher did."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path.resolve()
    ipu_compat.uninstall()
    sys.modules.pop("project", None)


@needs_keras
def test_an_unedited_program_trains_as_a_plain_loop(tmp_path):
    script = [str(HERE / "application" / "train.py"), "--ipus", "4", "--schedule=Interleaved"]
    finished = subprocess.run(
        [sys.executable, "-m", "ipu_compat", "--ipus", "4", *script],
        cwd=str(tmp_path),
        env={**os.environ, "PYTHONPATH": str(HERE.parents[1])},
        stdout=subprocess.PIPE,
        timeout=600,
        check=True,
    )
    weights, losses = plain_training(2, 4, replicas=2)
    assert_allclose(np.loadtxt(io.BytesIO(finished.stdout)), losses.reshape(8, 2), rtol=1e-4)
    saved = [tf.train.load_variable(str(tmp_path), name).item() for name in ("first/dense/kernel", "last/kernel")]
    assert_allclose(saved, weights, rtol=1e-5)


@pytest.mark.parametrize(
    "command, home, enforced, ipus",
    [
        (["project/__main__.py"], "project", True, 1),
        (["--no-hardware-limits", "--ipus", "8", "--", "project/__main__.py"], "project", False, 8),
        (["project"], "project", True, 1),
        (["-m", "project"], "", True, 1),
    ],
)
def test_options_come_before_the_script_and_the_rest_is_its_own(folder, capsys, command, home, enforced, ipus):
    (folder / "project").mkdir()
    (folder / "project" / "__main__.py").write_text(REPORT)
    flags = ["--ipus", "2", "--help", "-m", "--", "--no-hardware-limits"]
    main(command + flags)
    name, arguments, searched, *options = json.loads(capsys.readouterr().out)
    assert (name, arguments, options) == ("__main__", flags, [enforced, ipus])
    assert Path(searched).resolve() == folder / home


def test_the_scripts_exit_status_passes_through(folder):
    (folder / "script.py").write_text("raise SystemExit(7)")
    with pytest.raises(SystemExit, match="7"):
        main(["script.py"])


@pytest.mark.parametrize(
    "command, phrase",
    [
        ([], "name the script"),
        (["absent.py"], "there is no script 'absent.py'"),
        (["-m", "absent.train"], "there is no module 'absent.train'"),
        (["--ipus", "0", "absent.py"], "--ipus must be 1 or more"),
    ],
)
def test_mistakes(folder, capsys, command, phrase):
    with pytest.raises(SystemExit, match="2"):
        main(command)
    assert phrase in capsys.readouterr().err
