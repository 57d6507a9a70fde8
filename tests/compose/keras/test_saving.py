"""Keras' files under any name and in a store, through a kill, a failed write and a second run."""

import contextlib
import itertools
import os
import signal

import pytest

from pipestages.base.filesystem import lease
from pipestages.base.filesystem.paths import as_path, files_under
from pipestages.compose.keras.saving import guarded
from pipestages.errors import UserError
from pipestages.tfcompat import IS_TF1
from tests.compose.keras import job
from tests.places import address, failing_store

thorough = pytest.mark.thorough
current = pytest.mark.skipif(IS_TF1, reason="TensorFlow 1.15 has no BackupAndRestore")


def loaded(model, path):
    model.load_weights(path)
    return job.epochs_in(model)


def set_epochs(model, count):
    model.set_weights([*model.get_weights()[:-1], 0 * model.get_weights()[-1] - count])


@pytest.mark.parametrize("kind", ["local", "file", "ram"])
def test_a_save_that_fails_half_way_leaves_the_one_before(keras, tmp_path, monkeypatch, kind):
    def half(self, path, *_):
        with open(path, "wb") as file:
            file.write(b"half")
        raise OSError(28, "whatever the library says")

    monkeypatch.chdir(tmp_path)
    model, folder = job.counter(keras), address(kind, tmp_path / "runs")
    set_epochs(model, 3)
    model.save_weights(f"{folder}/m.weights.h5")
    with monkeypatch.context() as patch:
        for method in ("save", "save_weights"):
            patch.setattr(type(model.model), method, half)
            with pytest.raises(OSError, match=r"No space left on device: .*m\.weights\.h5'"):
                getattr(model, method)(f"{folder}/m.weights.h5")
    set_epochs(model, 0)
    assert loaded(model, f"{folder}/m.weights.h5") == 3
    assert files_under(as_path(folder)) == ["m.weights.h5"] and set(os.listdir(".")) <= {"runs"}


def test_a_save_follows_a_link_and_keeps_the_permissions(any_keras, tmp_path):
    model, real, link = job.counter(any_keras), tmp_path / "real.weights.h5", tmp_path / "link.weights.h5"
    real.touch(0o600)
    link.symlink_to(real)
    set_epochs(model, 2)
    model.save_weights(link)
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600 and loaded(model, real) == 2


@pytest.mark.parametrize("kind", ["local", "ram"])
@pytest.mark.parametrize("saver", ["checkpoint", pytest.param("backup", marks=current)])
def test_a_second_run_is_refused(any_keras, tmp_path, monkeypatch, kind, saver):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.01)
    first, second, folder = job.counter(any_keras), job.counter(any_keras), address(kind, tmp_path, "run")
    with guarded(any_keras, first.model, [job.saver(any_keras, folder, saver)]):
        with pytest.raises(UserError, match="Another run is writing .* another (filepath|backup_dir)"):
            job.fit(second, 1, job.saver(any_keras, folder, saver))
        with guarded(any_keras, second.model, [any_keras.callbacks.ModelCheckpoint(folder + "/{epoch}/other.keras")]):
            assert len([name for name in files_under(as_path(folder)) if ".lock" in name]) == 2
    assert files_under(as_path(folder)) == []


@current
@pytest.mark.parametrize("killed", [True, pytest.param(False, marks=pytest.mark.exhaustive)], ids=["killed", "failed"])
def test_a_backup_that_ends_at_any_moment_has_the_weights_of_its_epoch(any_keras, tmp_path, monkeypatch, killed):
    if not hasattr(any_keras, "ops"):
        pytest.skip("Keras 2 has both in one TensorFlow checkpoint")
    model, survivors = job.counter(any_keras), []
    for moment in itertools.count():
        backup, ended = job.saver(any_keras, address("ram", tmp_path, "run"), "backup"), False
        backup.set_model(model.model)
        with guarded(any_keras, model.model, [backup]):
            set_epochs(model, 1)
            backup.on_epoch_end(0)
            set_epochs(model, 2)
            with failing_store(monkeypatch, moment, killed), contextlib.suppress(OSError):
                backup.on_epoch_end(1)
                ended = not as_path(backup.backup_dir + "/.next").exists()
        with guarded(any_keras, model.model, [backup]):
            backup.on_train_begin()
        assert job.epochs_in(model) == model.model._initial_epoch
        survivors.append(job.epochs_in(model))
        if ended:
            break
    assert survivors == sorted(survivors) and survivors.count(1) >= 3 and survivors.count(2) >= 3


@thorough
@current
@pytest.mark.parametrize("kind", ["file", "ram"])
def test_a_backup_is_found_again_in_any_folder(keras, tmp_path, kind):
    def cut(epoch, logs):
        if epoch == 2:
            raise InterruptedError

    model, is_keras_2 = job.counter(keras), not hasattr(keras, "ops")
    if is_keras_2 and kind == "ram":
        with pytest.raises(UserError, match="Keras 2 cannot read a backup"):
            job.fit(model, 3, job.saver(keras, address(kind, tmp_path), "backup"))
    folder = address(kind, tmp_path, "run" if is_keras_2 and kind == "ram" else "lr[0.1]")
    with pytest.raises(InterruptedError):
        job.fit(model, 3, job.saver(keras, folder, "backup"), keras.callbacks.LambdaCallback(on_epoch_begin=cut))
    set_epochs(model, 0)
    assert job.fit(model, 3, job.saver(keras, folder, "backup"), job.saver(keras, folder, "checkpoint")).epoch == [2]
    assert loaded(model, f"{folder}/model.weights.h5") == 3


@thorough
@pytest.mark.parametrize("saver", ["checkpoint", pytest.param("backup", marks=[current, pytest.mark.exhaustive])])
def test_real_processes_that_are_killed_in_a_save_or_fail_to_write_lose_nothing(any_keras, tmp_path, forker, saver):
    if not hasattr(any_keras, "ops"):
        pytest.skip("the job is written for Keras 3")
    folder, model = tmp_path / "lr[0.1]", job.counter(any_keras, 1 << 20)
    command = [job.__name__, "keras", str(folder), saver]
    process = forker.start(tmp_path / "killed", [*command, "10000"], {})
    try:
        process.await_line("saved")
        while not (process.read("status") or any(".partial" in root for root, _, files in os.walk(folder) if files)):
            pass
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.send_signal(signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL, process.read("stderr")
    saved = process.read("stdout").count("saved")

    process = forker.start(tmp_path / "full", [*command, str(saved + 2), "1000000"], {})
    assert process.wait() != 0 and f"File too large: '{folder}" in process.read("stderr"), process.read("stderr")

    if saver == "backup":
        assert job.fit(model, saved + 2, job.saver(any_keras, folder, saver)).epoch[0] in (saved, saved + 1)
        assert job.epochs_in(model) == saved + 2
    else:
        assert loaded(model, folder / "model.weights.h5") in (saved, saved + 1)
        assert files_under(folder) == ["model.weights.h5"]
