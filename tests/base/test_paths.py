"""A path means itself, and behaves alike on every file system."""

import gzip
import os
from pathlib import Path

import numpy as np
import pytest

from pipestages.base import values
from pipestages.base.filesystem.files import atomic_write, move_folder, open_bytes, read_text, written_locally
from pipestages.base.filesystem.paths import as_path, files_under, local_copy, matching, remove_folder
from pipestages.errors import UserError
from tests.places import address, needs_ram

FILES = ["a.txt", "b[1].txt", "sub/c.txt", "sub/deep/d.bin"]


@pytest.fixture(params=["local", "file", "ram"])
def folder(request, tmp_path):
    folder = as_path(address(request.param, tmp_path))
    for name in FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(name.encode())
    return folder


@pytest.mark.parametrize(
    "pattern, names",
    [
        ("*.txt", ["a.txt", "b[1].txt"]),
        ("b[1].txt", ["b[1].txt"]),
        ("[ab].txt", ["a.txt"]),
        ("*/*.txt", ["sub/c.txt"]),
        ("**/*.bin", ["sub/deep/d.bin"]),
        ("sub", ["sub"]),
        ("absent/*", []),
    ],
)
def test_only_what_names_nothing_is_a_pattern(folder, pattern, names):
    assert matching(f"{folder}/{pattern}") == [folder / name for name in names]


def test_the_beginning_of_a_name_is_no_path(folder):
    for name in ("sub.old", "sub2", "su"):
        (folder / name).mkdir()
        (folder / name / "kept").write_bytes(b"")
    (folder / "a").mkdir()
    assert (folder / "a").is_dir() and not list((folder / "a").iterdir())
    assert files_under(folder / "sub") == ["c.txt", "deep/d.bin"]
    for name in ("a", "sub", "s"):
        remove_folder(folder / name)
        assert not (folder / name).exists() and not (folder / name).is_dir()
    assert files_under(folder) == ["a.txt", "b[1].txt", "su/kept", "sub.old/kept", "sub2/kept"]


def test_files_are_ordinary_streams(folder):
    data = np.random.RandomState(0).bytes(600_000)
    with atomic_write(folder / "data.gz", "wb") as file:
        file.write(gzip.compress(data))
    with open_bytes(str(folder / "data.gz")) as file:
        assert gzip.GzipFile(fileobj=file).read() == data
        assert file.seek(-4, os.SEEK_END) == (folder / "data.gz").stat().st_size - 4
        assert int.from_bytes(file.read(), "little") == len(data)
    with atomic_write(folder / "arrays.npz", "wb") as file:
        np.savez(file, x=[1, 2])
    with open_bytes(folder / "arrays.npz") as file:
        assert list(np.load(file)["x"]) == [1, 2]
    with pytest.raises(UserError, match=r"absent: No such file"):
        read_text(folder / "absent")


def test_a_failed_write_leaves_the_old_file(folder):
    with pytest.raises(ZeroDivisionError), atomic_write(folder / "a.txt") as file:
        file.write("half")
        file.write(1 / 0)
    assert read_text(folder / "a.txt") == "a.txt"
    assert files_under(folder) == FILES


def test_folders_are_copied_written_and_moved(folder):
    with local_copy(folder) as source, written_locally(folder / "sub") as target:
        assert files_under(source) == FILES
        (target / "deep").mkdir(exist_ok=True)
        (target / "deep/e").write_bytes((source / "a.txt").read_bytes())
    move_folder(folder / "sub", folder / "moved")
    assert files_under(folder) == ["a.txt", "b[1].txt", "moved/c.txt", "moved/deep/d.bin", "moved/deep/e"]
    assert read_text(folder / "moved/deep/e") == "a.txt"


@pytest.mark.parametrize(
    "source, complaint",
    [
        ("nosuch://bucket/run", "no file system for nosuch://"),
        (Path("ram://run"), "two slashes"),
        ("file://run/a", "three"),
    ],
)
def test_a_bad_address_is_refused(source, complaint):
    with pytest.raises(UserError, match=complaint):
        as_path(source)
    with pytest.raises(ValueError, match=complaint):
        values.path(str(source))


@needs_ram
def test_an_address_never_passes_for_a_local_path():
    assert str(as_path("RAM://run//a/") / "b") == "ram://run/a/b"
    with pytest.raises(TypeError):
        os.makedirs(as_path("ram://run"))
