"""The public names, the size of the rooms, and the helpers that all packages share."""

import ast
import codecs
import collections
import importlib
import inspect
import re
from pathlib import Path

import pytest

import pipestages as ps
from pipestages.base.filesystem.files import atomic_write, read_text
from pipestages.core.backends import Backend
from pipestages.errors import UserError


@pytest.mark.parametrize("package", ["pipestages", "pipestages.optim"])
def test_the_names_that_load_lazily_are_those_that_type_checkers_see(package):
    module = importlib.import_module(package)
    (block,) = [node for node in ast.parse(inspect.getsource(module)).body if "TYPE_CHECKING" in ast.dump(node)][1:]
    declared = {alias.name: node.module for node in block.body for alias in node.names}
    assert sorted(declared) == [name for name in sorted(module.__all__) if name not in vars(module)]
    for name, source in declared.items():
        assert getattr(module, name) is getattr(importlib.import_module(source), name)


@pytest.mark.parametrize("backend", ["engine", "graphcore"])
def test_each_back_end_has_the_whole_interface(backend):
    module = importlib.import_module("pipestages." + backend)
    assert [name for name in Backend.__annotations__ if not callable(getattr(module, name, None))] == []


def test_no_folder_of_the_source_is_crowded():
    root = Path(ps.__file__).parents[1]
    packages = ("pipestages", "bert", "resnet", "estimators", "ipu_compat", "benchmarks")
    sizes = collections.Counter(path.parent for package in packages for path in (root / package).rglob("[!_]*.py"))
    assert {folder: size for folder, size in sizes.items() if size > 15} == {}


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


def test_the_architecture_page_names_files_that_exist_and_the_rooms_in_the_order_that_ci_holds():
    package = Path(ps.__file__).parent
    page = (package.parent / "docs" / "architecture.md").read_text(encoding="utf-8")
    places = (package.parent, package, package / "engine")
    assert [name for name in re.findall(r"`(\w+/[\w/.]+)`", page) if not any((p / name).exists() for p in places)] == []
    rows = page.partition("| Room |")[2].partition("\n\n")[0].splitlines()[2:]
    layers = re.search(r'"__main__",(.*?)\]', (package.parent / "pyproject.toml").read_text(), re.DOTALL).group(1)
    assert [name for row in rows for name in re.findall(r"\w+", row.split("|")[1])] == re.findall(r"\w+", layers)
