"""A `model_dir` with any name and in a store, under a kill, a failed write and a second run."""

import contextlib
import itertools
import os
import signal

import pytest
from pytest import approx

from estimators.model_dir import ModelDir, read_position
from estimators.position import Position
from pipestages.base.failures import RunFailed
from pipestages.base.filesystem import lease
from pipestages.base.filesystem.paths import as_path, files_under
from pipestages.errors import UserError
from pipestages.run.storage.reading import read_weights
from pipestages.tfcompat import tf
from tests.estimators import job
from tests.estimators.helpers import RATE, data, make, plain_training, weights
from tests.places import address, failing_store


@pytest.fixture
def save():
    """Saves a checkpoint whose one variable, and whose position, is its step."""
    with tf.Graph().as_default(), tf.Session() as session:
        variable, savers = tf.Variable(0, name="step"), {}

        def save(folder, step, keep=1, hours=10000.0):
            if (keep, hours) not in savers:
                savers[keep, hours] = tf.train.Saver(max_to_keep=keep, keep_checkpoint_every_n_hours=hours)
            session.run(variable.initializer, {variable.initial_value: step})
            if not as_path(folder).exists():
                as_path(folder).mkdir()
            return ModelDir(folder).save(session, savers[keep, hours], step, Position(step))

        yield save


def indices(folder):
    return sorted(path.stem for path in as_path(folder).glob("*.index"))


@pytest.mark.parametrize(
    "kind", ["local", *[pytest.param(kind, marks=pytest.mark.thorough) for kind in ("file", "ram")]]
)
def test_every_method_means_the_folder_that_it_is_given(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    folder = address(kind, tmp_path / "runs")
    estimator = make(folder, config={"keep_checkpoint_max": 2}).train(data(), steps=4).train(data(), steps=4)
    expected = plain_training(4)[0]
    assert weights(estimator) == approx(expected)
    assert indices(folder) == ["model.ckpt-4", "model.ckpt-8"]
    assert estimator.evaluate(data(), steps=4, checkpoint_path=f"{folder}/model.ckpt-4")["global_step"] == 4
    assert list(as_path(folder).glob("eval/events.*")) and list(as_path(folder).glob("events.*"))

    stages = [lambda x, y: x * tf.get_variable("a", []), lambda x: x * tf.get_variable("b", [])]
    warm = make(f"{folder}/warm", warm_start_from=folder, computational_stages=stages)
    assert next(warm.predict(lambda: tf.data.Dataset.from_tensors(([1.0], 0)))) == approx(expected[0] * expected[1])
    exported = warm.export_saved_model(
        f"{folder}/out", lambda: tf.placeholder(tf.float32), {"note": f"{folder}/checkpoint"}, checkpoint_path=folder
    )
    assert read_weights(as_path(exported) / "variables")["a"] == approx(expected[0])
    assert {"saved_model.pb", "assets.extra/note"} < set(files_under(as_path(exported)))
    assert list(as_path(f"{folder}/out").iterdir()) == [as_path(exported)] and set(os.listdir(".")) <= {"runs"}


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "failed"])
def test_a_save_that_ends_at_any_moment_leaves_a_whole_checkpoint_and_its_position(tmp_path, monkeypatch, save, killed):
    survivors = []
    for moment in itertools.count():
        folder, ended = address("ram", tmp_path, "run"), False
        save(folder, 1)
        with failing_store(monkeypatch, moment, killed):
            try:
                ended = save(folder, 2)
            except RunFailed as failure:
                assert "at step 2: over quota. The last good checkpoint is ram://" in str(failure)
        newest = ModelDir(folder).newest()
        survivors.append(read_weights(newest)["step"])
        assert read_position(newest) == Position(survivors[-1]) and tf.train.latest_checkpoint(folder) == str(newest)
        if ended:
            break
    assert survivors == sorted(survivors) and survivors.count(1) >= 4 and survivors.count(2) >= 4


@pytest.mark.parametrize("kind", ["local", "ram"])
def test_a_second_run_is_refused(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.01)
    folder = address(kind, tmp_path)
    with ModelDir(folder).locked(), pytest.raises(UserError, match="Another run is writing .* another model_dir"):
        make(folder).train(data(), steps=4)


def test_a_run_of_the_command_line_is_left_alone(tmp_path):
    (tmp_path / "ckpt-3").mkdir()
    (tmp_path / "ckpt-3/record.json").touch()
    with pytest.raises(UserError, match="holds a run of `pipestages train`"):
        make(tmp_path).train(data(), steps=4)


def test_checkpoints_are_found_without_their_pointer_or_their_newest(tmp_path, save, caplog):
    for step in (8, 9, 10, 11):
        save(tmp_path, step, keep=0)
    (tmp_path / "model.ckpt-11.index").unlink()
    with ModelDir(tmp_path).locked():
        assert "model.ckpt-11, is gone" in caplog.text and ModelDir(tmp_path).newest().name == "model.ckpt-10"
    (tmp_path / "checkpoint").unlink()
    assert ModelDir(tmp_path).newest().name == "model.ckpt-10"


def test_a_copy_whose_pointer_leads_to_the_original_does_not_remove_its_checkpoints(tmp_path, save):
    original = save(tmp_path / "original", 1)
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy/checkpoint").write_text(f'model_checkpoint_path: "{original}"')
    assert ModelDir(tmp_path / "copy").newest() == original
    save(tmp_path / "copy", 2)
    assert indices(tmp_path / "original") == ["model.ckpt-1"]


def test_one_checkpoint_is_kept_every_so_many_hours(tmp_path, save):
    for step, hours_from_now in enumerate([0.5, 1.5, 0]):
        index = f"{save(tmp_path, step, hours=1.0)}.index"
        os.utime(index, (0, os.path.getmtime(index) + 3600 * hours_from_now))
    assert indices(tmp_path) == ["model.ckpt-1", "model.ckpt-2"]


@pytest.mark.thorough
def test_a_damaged_checkpoint_is_named_and_kept(tmp_path):
    estimator = make(tmp_path).train(data(), steps=4)
    (tmp_path / "model.ckpt-4.data-00000-of-00001").write_bytes(b"")
    with pytest.raises(UserError, match=r"model.ckpt-4 is damaged"):
        estimator.train(data(), steps=4)
    assert indices(tmp_path) == ["model.ckpt-0", "model.ckpt-4"]


@pytest.mark.thorough
def test_real_processes_that_are_killed_in_a_save_or_fail_to_write_lose_no_stored_step(tmp_path, forker):
    model_dir = address("file", tmp_path, "lr[0.1]")
    folder, estimator = as_path(model_dir), job.estimator(model_dir)
    process = forker.start(tmp_path / "killed", [job.__name__, model_dir, "4"], {})
    try:
        process.await_line("trained\ntrained")
        with pytest.raises(UserError, match="Another run is writing"):
            estimator.train(job.numbers, steps=4)
        while not (process.read("status") or any(folder.glob("*.tempstate*"))):
            pass
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.send_signal(signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL, process.read("stderr")
    step = int(estimator.get_variable_value("global_step"))

    process = forker.start(tmp_path / "full", [job.__name__, model_dir, "4", "1000000"], {})
    assert process.wait() == 1
    assert f"File too large. The last good checkpoint is {folder}/model.ckpt-{step}." in process.read("stderr")

    estimator.train(job.numbers, max_steps=step + 8)
    assert estimator.get_variable_value("a") == approx(-RATE * sum(range(step + 8)))
    assert not list(folder.glob("*.tempstate*"))


@pytest.mark.thorough
def test_sigterm_saves_before_it_ends_the_process(tmp_path, forker):
    process = forker.start(tmp_path / "process", [job.__name__, str(tmp_path / "model"), "1000000"], {})
    process.await_line("trained")
    process.send_signal(signal.SIGTERM)
    assert process.wait() == -signal.SIGTERM
    step = 4 * process.read("stdout").count("trained")
    assert read_position(tmp_path / f"model/model.ckpt-{step}") == Position(0, step)
    assert job.estimator(tmp_path / "model").get_variable_value("a") == approx(-RATE * sum(range(step)))
