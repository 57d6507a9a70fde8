"""`python -m ipu_compat --check`."""

import codecs
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from ipu_compat import sources
from ipu_compat.check.catalogue import short
from ipu_compat.launcher import main
from ipu_compat.symbols import Support, declared
from pipestages.tfcompat import IS_TF1
from tests.ipu_compat.programs import execute
from tests.ipu_compat.test_installation import USED

IPU = "from tensorflow.python import ipu\n"
SCRIPT = IPU + "# café\nipu.loops.repeat\nipu.serving.export_pipeline\n"
REPEAT, SCOPE = "ipu.loops.repeat", "ipu.scopes.ipu_scope"


class Report:
    def __init__(self, status, text):
        self.status, self.text = status, text
        self.sections = dict(re.findall(r"^(\w[\w ]+):\n((?:  .*\n)+)", text, re.MULTILINE))

    def names(self, support=Support.SUPPORTED):
        """Each name of one section, with its places."""
        return dict(re.findall(r"^  (\S+)  \((.*)\)$", self.sections.get(support.value.capitalize(), ""), re.MULTILINE))


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Writes files into the working folder, and checks `paths`. Text alone is one script."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def check(files, *paths):
        for name, content in (files if isinstance(files, dict) else {"a.py": files}).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        with pytest.raises(SystemExit) as ended:
            main(["--check", *(paths or ["."])])
        return Report(ended.value.code, "".join(capsys.readouterr()))

    return check


def notebook(*cells):
    code = [{"cell_type": "code", "source": cell.splitlines(True)} for cell in cells]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "ipu.loops.while_loop"}, *code]}).encode()


def test_the_report_has_each_name_with_its_places_and_the_way_out(check):
    report = check({"a.py": SCRIPT + "ipu.utils.reset_ipu_seed(1)\nipu.loops.repaet", "b/c.py": SCRIPT})
    assert report.names() == {REPEAT: "a.py:3 and 1 more"}
    assert report.names(Support.WITHOUT_EFFECT) == {"ipu.utils.reset_ipu_seed": "a.py:5"}
    assert report.names(Support.REFUSED) == {
        "ipu.loops.repaet": "a.py:6",
        "ipu.serving.export_pipeline": f"a.py:4, {Path('b/c.py')}:4",
    }
    assert "Did you mean 'repeat'?" in report.text and "export a SavedModel" in report.text
    assert report.text.endswith("Names in 2 file(s): 1 supported, 1 without effect, 2 refused.\n")
    assert (report.status, check({}, "b").status, check(IPU + "ipu.loops.repeat", "a.py").status) == (1, 1, 0)


def test_every_declared_name_is_found_under_each_of_its_modules(check):
    symbols = declared()[0]
    lines = [f"from {module} import {symbol.name}" for symbol in symbols for module in symbol.modules]
    report = check("\n".join(lines))
    for support in Support:
        expected = {short(f"{one.modules[0]}.{one.name}") for one in symbols if one.support is support}
        assert set(report.names(support)) == expected


@pytest.mark.parametrize(
    "path", [*USED.split()[::6], "autoshard", "horovod.ops", "ops.loops.repeat", "nn_ops.ctc_loss"]
)
def test_a_name_is_refused_as_unknown_if_running_it_fails(ipu, check, path):
    try:
        execute(f"{IPU}ipu.{path}")
    except AttributeError:
        assert "has no such name" in check(f"{IPU}ipu.{path}").text
    else:
        report = check(f"{IPU}ipu.{path}")
        assert report.status == 0 and path.split(".")[-1] in report.text


@pytest.mark.parametrize(
    "source",
    [
        "import tensorflow as tf\ntf.python.ipu.loops.repeat(1)",
        "import tensorflow.python.ipu.loops\ntensorflow.python.ipu.loops.repeat",
        "import tensorflow_core.python.ipu.loops as l\nl.repeat",
        "from tensorflow.python.ipu.loops import repeat as again",
        "from tensorflow.python.ipu.loops import *\nprint(repeat(len))",
        "from tensorflow.python.ipu import *\nloops.repeat",
        IPU + "a = b = ipu\nc: object = b.loops\nc.repeat",
        IPU + "getattr(ipu.loops, 'repeat')",
        "import importlib\nm = importlib.import_module('tensorflow.python.ipu')\nm.loops.repeat",
        "def f():\n    return [ipu.loops.repeat(n).op for n in (1, 2)]\n" + IPU,
        "def load():\n    global ipu\n    " + IPU + "def f():\n    ipu.loops.repeat",
        IPU + "def f(ipu=ipu.loops.repeat):\n    ipu.mine",
        IPU + "class A:\n    ipu = 1\n    def f(self):\n        ipu.loops.repeat",
        IPU + "x = " + " + ".join(["ipu.loops.repeat"] * 400),
        IPU + "import a0\nipu.loops.repeat\n" + "".join(f"a{n + 1} = a{n}.x; a{n + 1} = a{n}.y\n" for n in range(60)),
    ],
)
def test_a_name_is_followed_through_imports_aliases_and_scopes(check, source):
    report = check(source)
    assert (list(report.names()), report.status) == ([REPEAT], 0)


def test_the_programs_own_names_are_not_taken_for_graphcores(check):
    report = check(
        """
        from tensorflow.python.ipu import config, scopes, utils
        from .pva import mine
        import popdistant, keras
        config = config.IPUConfig()
        config.auto_select_ipus = 2
        def f(utils, *scopes):
            return utils.mine, scopes.count, lambda config: config.rate, "ipu.serving.export_pipeline"  # pva.openReport
        print([utils.mine for utils in ()], scopes.__file__, popdistant.mine, mine.x, keras.Model.fit)
        """
    )
    assert (list(report.names()), report.status) == (["ipu.config.IPUConfig"], 0)


def test_an_optional_import_and_a_package_without_a_stand_in(check):
    report = check("try:\n    import popdist\nexcept ImportError:\n    popdist = None\npopdist.run()\nimport poptorch")
    assert report.names(Support.REFUSED) == {"popdist.run": "a.py:5", "poptorch": "a.py:6"}


def test_a_keras_models_methods_are_known_by_their_names(check):
    report = check(
        """
        import tensorflow as tf
        self.model.set_pipelining_options()
        make().set_asynchronous_callbacks(True)
        model.export_for_ipu_serving, model.fit, tf.keras.ipu.PipelineStage, tf.keras.ipu.Stage
        """
    )
    assert [list(report.names(support)) for support in Support] == [
        ["keras.Model.set_pipelining_options", "keras.ipu.PipelineStage"],
        ["keras.Model.set_asynchronous_callbacks"],
        ["keras.Model.export_for_ipu_serving", "keras.ipu.Stage"],
    ]


def test_contrib_counts_where_tensorflow_has_lost_it(check):
    report = check("import tensorflow as tf\ntf.contrib.layers.xavier_initializer, tf.contrib.slim.conv2d")
    found = [*report.names(), *report.names(Support.REFUSED)]
    assert found == ([] if IS_TF1 else ["tensorflow.contrib.layers.xavier_initializer", "tensorflow.contrib.slim"])


def test_a_notebooks_cells_share_their_imports_and_may_hold_magics(check):
    cells = [
        "%pip install a \\\n  b\n" + IPU + "ipu.loops?",
        "if 1:\n    out = !ls\n    %time ipu.loops.repeat(1)",
        "%%bash\nls -l *",
        "%%time\nipu.scopes.ipu_scope",
        "x = (5\n% ipu.replication_ops.replication_index())",
        "print 1",
    ]
    report = check({"n.ipynb": notebook(*cells)})
    index = "ipu.ops.replication_ops.replication_index"
    assert report.names() == {REPEAT: "n.ipynb:cell 3:3", SCOPE: "n.ipynb:cell 5:2", index: "n.ipynb:cell 6:2"}
    assert report.sections["Not read"].count("\n") == 1 and "n.ipynb:cell 7:1" in report.sections["Not read"]


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + SCRIPT.replace("\n", "\r\n").encode(),
        SCRIPT.replace("# ", "# coding: cp1252 ").encode("cp1252"),
        (SCRIPT + r"'\d'").encode(),
    ],
    ids=["windows", "declared", "odd escape"],
)
def test_a_script_is_decoded_as_python_does(check, content):
    assert check(content).names() == {REPEAT: "a.py:3"}


@pytest.mark.parametrize(
    "name, content, phrase",
    [
        ("b.py", b"\nprint 'old'", "b.py:2: this Python cannot parse it"),
        ("b.py", SCRIPT.encode("utf-16"), "save it as UTF-8"),
        ("b.py", b"x = '\xe9'", "cannot parse"),
        ("b.py", b"(" * 500 + b")" * 500, "cannot parse"),
        ("b.py", b"#" * (sources.MAX_SCRIPT_BYTES + 1), "limit of 2 MiB"),
        ("b.ipynb", b"{\n,", "b.ipynb:2: this is not a notebook's JSON"),
        ("b.ipynb", b'{"worksheets": []}', "format 4"),
        ("b.ipynb", b"[1]", "format 4"),
    ],
    ids=["python 2", "utf-16", "latin", "deep", "large", "no json", "old notebook", "no notebook"],
)
def test_a_file_that_cannot_be_read_is_named_and_the_others_are_reported(check, name, content, phrase):
    report = check({"a.py": SCRIPT, name: content})
    assert phrase in report.sections["Not read"] and "may be incomplete" in report.text
    assert (list(report.names()), report.status) == ([REPEAT], 2)


def test_hidden_and_installed_files_are_left_out_and_a_link_is_named(check):
    others = ["own/.git/a.py", "own/._a.py", "own/env/a.py", "own/env/pyvenv.cfg", "own/site-packages/a.py", "far/a.py"]
    assert check(dict.fromkeys([*others, "own/a.py"], SCRIPT), "own", "own/a.py").names() == {REPEAT: "own/a.py:3"}
    Path("own/circle").symlink_to(".")
    Path("own/link").symlink_to("../far")
    os.mkfifo("own/pipe.py")
    link, pipe = check({}, "own").sections["Not read"].splitlines()
    assert "own/link is a link" in link and "own/pipe.py is not a regular file" in pipe


@pytest.mark.parametrize(
    "paths, phrase", [(["absent"], "no file or folder 'absent'"), (["."], "no .py or .ipynb"), (["-m", "a"], "-m")]
)
def test_mistakes(check, paths, phrase):
    report = check({}, *paths)
    assert report.status == 2 and phrase in report.text


@pytest.mark.thorough
def test_nothing_of_the_program_runs(tmp_path):
    for name in ("train", "estimators", "numpy", "jax"):
        (tmp_path / f"{name}.py").write_text("open('ran', 'w')\n" + SCRIPT, encoding="utf-8")
    finished = subprocess.run(
        [sys.executable, "-m", "ipu_compat", "--check", "."],
        cwd=str(tmp_path),
        env={**os.environ, "PYTHONPATH": str(Path(__file__).resolve().parents[2])},
        stdout=subprocess.PIPE,
        timeout=600,
        check=False,
    )
    assert finished.returncode == 1 and b"4 file(s): 1 supported" in finished.stdout
    assert not (tmp_path / "ran").exists()
