"""Runs in folders with any name, and in a store."""

import contextlib
import itertools
import os
import threading

import numpy as np
import pytest

from pipestages.base.filesystem import lease
from pipestages.base.filesystem.files import open_bytes
from pipestages.base.filesystem.paths import as_path, copy_file, files_under
from pipestages.cli.main import main
from pipestages.errors import UserError
from pipestages.run.storage import folder
from pipestages.run.storage.checkpoints import Checkpoints, read_checkpoint
from pipestages.run.storage.history import read_history
from pipestages.run.storage.reading import read_weights, saved_config
from pipestages.tfcompat import tf
from tests.cluster.forks import ROOT
from tests.places import address, failing_store
from tests.run.conftest import assert_same_weights


def run(command, output, *flags):
    return main([command, "toy.yml", "--output", str(output), *flags])


def copied(source, target):
    for name in files_under(source):
        copy_file(source / name, as_path(target) / name)
    return as_path(target)


@pytest.fixture
def store(tmp_path):
    return as_path(address("ram", tmp_path, "run"))


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.01)


@pytest.mark.parametrize(
    "kind", ["ram", *[pytest.param(kind, marks=pytest.mark.thorough) for kind in ("local", "file")]]
)
def test_a_run_resumes_predicts_and_exports_in_any_folder(workspace, trained, tmp_path, capsys, kind):
    output = address(kind, tmp_path / "runs")
    for _ in range(2):
        assert run("train", output, "--stop-after", "3") == 0
    assert_same_weights(read_weights(output), trained.weights())
    assert read_history(as_path(output)) == read_history(trained.folder / "out")
    assert saved_config(output)["width"] == 8

    assert run("predict", output) == 0
    assert f"Predictions: {as_path(output)}/predictions.npz" in capsys.readouterr().out
    with open_bytes(output + "/predictions.npz") as file:
        assert np.load(file)["logits"].shape == (23, 2)
    for _ in range(2):
        assert run("export", output) == 0
    exported = read_weights(output + "/saved_model/variables")
    assert_same_weights(exported, {name: trained.weights()[name] for name in ("average", "head", "hidden")})
    assert tf.saved_model.contains_saved_model(output + "/saved_model")
    assert not [name for name in files_under(as_path(output)) if "partial" in name or ".lock-" in name]
    assert set(os.listdir(".")) <= {"toy.yml", "runs"}


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["file", "ram"])
@pytest.mark.parametrize("key", ["restore_dir", "init_checkpoint"])
def test_weights_come_from_any_folder(workspace, trained, tmp_path, kind, key):
    source = address(kind, tmp_path, "lr[0.1]")
    copied(trained.folder / "out", source)
    assert workspace.run("eval", **{key: source}) == 0
    assert workspace.results()["metrics"]["loss"] == trained.results()["metrics"]["loss"]


@pytest.mark.thorough
def test_the_other_commands_write_to_a_store_too(workspace, store, monkeypatch):
    assert run("plan", store) == 0 and run("verify", store, "--steps", "1") == 0
    assert {"plan.json", "verify.json"} <= set(files_under(store))
    (workspace.folder / "bench.yml").write_text("toy: {config: toy.yml}\n")
    timing = ["--steps", "1", "--warmup-steps", "1", "--repeats", "1"]
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    assert main(["bench", "bench.yml", "--output", str(store / "bench"), *timing]) == 0
    assert {"results.json", "results.csv", "logs/1-toy.log"} <= set(files_under(store / "bench"))
    assert main(["bench", "bench.yml", "--list", "--compare", str(store / "bench")]) == 0


@pytest.mark.parametrize(
    "flags", [["--output", "nosuch://a"], *[["--set", f"{key}=nosuch://a"] for key in ("save_path", "init_checkpoint")]]
)
def test_an_unknown_scheme_is_refused_before_any_work(workspace, capsys, flags):
    assert main(["train", "toy.yml", *flags]) == 2
    assert "no file system for nosuch://" in capsys.readouterr().err
    assert os.listdir(".") == ["toy.yml"]


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "failed"])
def test_a_save_that_ends_at_any_moment_leaves_only_whole_checkpoints_in_a_store(store, monkeypatch, killed):
    def save(place, step):
        return Checkpoints(place).save(step, {"max_to_keep": 1}, {}, lambda prefix: as_path(prefix).write_bytes(b"w"))

    survivors = []
    for moment in itertools.count():
        place, ended = store / moment, False
        save(place, 1)
        with failing_store(monkeypatch, moment, killed), contextlib.suppress(OSError):
            ended = save(place, 2) and not (place / "ckpt-1").exists()
        survivors.append(Checkpoints(place).newest().step)
        assert read_checkpoint((place / (place / "checkpoint").read_text().split('"')[1]).parent)
        Checkpoints(place).go_back_to(survivors[-1])
        save(place, 3)
        assert [path.name for path in place.glob("ckpt-*")] == ["ckpt-3"]
        if ended and moment > 14:
            break
    assert survivors == sorted(survivors) and survivors.count(1) >= 4 and survivors.count(2) >= 4


@pytest.mark.thorough
def test_a_failed_write_to_a_store_names_its_cause_and_what_is_kept(workspace, trained, store, monkeypatch, capsys):
    copied(trained.folder / "out/ckpt-3", store / "ckpt-3")
    save = Checkpoints.save

    def failing_save(*arguments):
        with failing_store(monkeypatch, 2, killed=False):
            return save(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", failing_save)
        assert run("train", store) == 1
    assert f"step 6: over quota. The last good checkpoint is {store}/ckpt-3." in capsys.readouterr().err
    assert run("train", store) == 0
    assert_same_weights(read_weights(store), trained.weights())


def test_a_damaged_checkpoint_in_a_store_is_kept_aside(trained, store):
    copied(trained.folder / "out", store)
    (store / "ckpt-6/model.ckpt.index").write_bytes(b"")
    Checkpoints(store).go_back_to(Checkpoints(store).newest().step)
    assert files_under(store / "ckpt-6.damaged-1") == files_under(trained.folder / "out/ckpt-6")
    assert not (store / "ckpt-6").exists()


def test_a_second_run_on_a_store_is_refused(workspace, store, short_lease, capsys):
    with folder.locked(store):
        assert run("train", store) == 2
        assert f"Another run is writing to {store}" in capsys.readouterr().err
        lease.confirm_lease(store)
    with folder.locked(store):
        assert len(list(store.glob(".lock-*"))) == 1


def test_of_runs_that_start_together_at_most_one_gets_the_store(store, short_lease):
    start, done, holders = threading.Barrier(4), threading.Barrier(4), []

    def contend():
        start.wait()
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(UserError):
                holders.append(stack.enter_context(folder.locked(store)))
            done.wait()

    threads = [threading.Thread(target=contend) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(holders) <= 1


def test_a_killed_runs_claim_expires_and_a_run_that_lost_its_own_saves_nothing(store, short_lease, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.05)
    monkeypatch.setattr(lease, "_renew", lambda claim, released: None)
    (store / ".lock-killed").write_bytes(b"7")
    with folder.locked(store):
        (claim,) = store.glob(".lock-*")
        assert claim.name != ".lock-killed"
        claim.unlink()
        with pytest.raises(OSError, match="another run has taken the folder over"):
            Checkpoints(store).save(1, {"max_to_keep": 1}, {}, print)
