"""The public names, the direction of imports, and the helpers that all packages share."""

import ast
import codecs
from pathlib import Path

import pytest

import pipestages as ps
from pipestages.errors import UserError
from pipestages.files import atomic_write, read_text

ROOT = Path(__file__).resolve().parents[1]
# As in docs/architecture.md: none imports one that comes before it.
LAYERS = ("run", "compose", "graphcore", "portability", "optim", "engine", "cluster", "schedule")


def test_every_public_name_loads_and_none_is_a_module():
    import pipestages.pipeline  # noqa: F401  (a module with the name of a public function)

    assert [name for name in ps.__all__ if not callable(getattr(ps, name))] == []
    assert dir(ps) == ps.__all__


@pytest.mark.parametrize(
    "package, forbidden",
    [
        ("pipestages", ("ipu_compat", "estimators", "bert", "resnet", "examples", "benchmarks", "tests")),
        *((f"pipestages/{LAYERS[n]}", tuple(f"pipestages.{one}" for one in LAYERS[:n])) for n in range(1, len(LAYERS))),
        ("pipestages/schedule", ("tensorflow", "pipestages.tfcompat")),
        ("ipu_compat", ("bert", "resnet")),
        ("estimators", ("ipu_compat", "bert", "resnet")),
        ("bert", ("ipu_compat", "resnet", "estimators")),
        ("resnet", ("ipu_compat", "bert", "estimators")),
    ],
)
def test_imports_point_one_way(package, forbidden):
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [f"{node.module}.{alias.name}" for alias in node.names] if isinstance(node, ast.ImportFrom) else []
            assert not [name for name in names if name.startswith(forbidden)], path


@pytest.mark.parametrize(
    "data", [b"a\n\xc3\xa9\n", codecs.BOM_UTF8 + b"a\r\n\xc3\xa9\r\n", "a\r\xe9\r".encode("utf-16")]
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    assert read_text(tmp_path / "file") == "a\n\xe9\n"


@pytest.mark.parametrize("data, message", [(b"a\n\xe9", "line 2: this is not UTF-8"), (b"x" * 11, "limit of 10 bytes")])
def test_unreadable_text_is_named(tmp_path, data, message):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(UserError, match=message):
        read_text(tmp_path / "file", max_bytes=10)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "file") as file:
        file.write("new")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}
