"""The checkpoint store on its own, with made-up files in place of TensorFlow's."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from pipestages.errors import UserError
from pipestages.run.storage.checkpoints import Checkpoints, read_checkpoint

# Saves step 2 in place of step 1, and is killed just before the n-th call that changes the disk.
KILLED_WHILE_SAVING = """
import os, pathlib, sys
from pipestages.run.storage.checkpoints import Checkpoints

for moment in range(100):
    folder = pathlib.Path(sys.argv[1], str(moment))
    folder.mkdir()
    save = lambda step: Checkpoints(folder).save(
        step, {"max_to_keep": 1}, {}, lambda prefix: pathlib.Path(prefix + ".data").write_text(str(step)))
    save(1)
    if os.fork() == 0:
        calls = iter(range(moment))
        def watch(frame, event, function):
            changes = ("open", "mkdir", "fsync", "rename", "replace", "unlink", "rmdir")
            if event == "c_call" and function.__name__ in changes:
                if next(calls, None) is None:
                    os.kill(os.getpid(), 9)
        sys.setprofile(watch)
        save(2)
        os._exit(0)
    if os.wait()[1] == 0:
        break
"""


def save(folder, step, max_to_keep=0):
    def write(prefix):
        Path(prefix + ".data").write_text(f"weights of step {step}")

    return Checkpoints(folder).save(step, {"max_to_keep": max_to_keep, "scales": {0: 1.0}}, {}, write)


def test_only_the_newest_are_kept_and_tensorflows_pointer_follows(tmp_path):
    for step in (8, 9, 10):
        save(tmp_path, step, max_to_keep=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint", "ckpt-10", "ckpt-9"]
    assert "ckpt-10/model.ckpt" in (tmp_path / "checkpoint").read_text()
    assert Checkpoints(tmp_path).newest().step == 10


@pytest.mark.parametrize("name", ["model.ckpt.data", "record.json"])
@pytest.mark.parametrize("damage", [lambda data: data[:9], lambda data: data.replace(b" 2", b" 3"), None])
def test_a_damaged_checkpoint_is_passed_over_and_kept_aside(tmp_path, caplog, name, damage):
    save(tmp_path, 1)
    file = save(tmp_path, 2).folder / name
    if damage:
        file.write_bytes(damage(file.read_bytes()))
    else:
        file.unlink()
    assert Checkpoints(tmp_path).newest().step == 1
    assert f"ckpt-2 is damaged: {name}" in caplog.text
    Checkpoints(tmp_path).go_back_to(1)
    assert "ckpt-1/" in (tmp_path / "checkpoint").read_text()
    save(tmp_path, 2, max_to_keep=1)
    assert sorted(path.name for path in tmp_path.glob("ckpt-*")) == ["ckpt-2", "ckpt-2.damaged-1"]


def test_a_newer_format_is_refused_not_taken_for_damage(tmp_path):
    (save(tmp_path, 1).folder / "record.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(UserError, match="has format 2"):
        Checkpoints(tmp_path).newest()


def test_a_kill_at_any_moment_of_a_save_leaves_only_whole_checkpoints(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, str(tmp_path)], check=True)
    survivors = []
    for folder in tmp_path.iterdir():
        steps = [read_checkpoint(path.parent).step for path in folder.glob("ckpt-*/record.json")]
        assert Checkpoints(folder).newest().step == max(steps)
        assert (folder / (folder / "checkpoint").read_text().split('"')[1]).parent.is_dir()
        survivors.append(max(steps))
        Checkpoints(folder).go_back_to(max(steps))
        assert sorted(path.name for path in folder.glob("ckpt-*")) == [f"ckpt-{step}" for step in sorted(steps)]
        assert save(folder, 3).step == 3
    assert survivors.count(1) >= 4 and survivors.count(2) >= 4
