import json

import numpy as np
import pytest

from pipestages.cli.main import main
from pipestages.run.storage.reading import read_weights
from tests.resnet.helpers import noise, write_image


def run(command, output, *options, **settings):
    overrides = [part for name, value in settings.items() for part in ("--set", f"{name}={value}")]
    return main([command, "--output", str(output), *options, *overrides])


@pytest.mark.thorough
def test_a_third_of_the_default_run_reaches_its_accuracy(tmp_path):
    assert run("train", tmp_path, epochs=10) == 0
    assert json.loads((tmp_path / "results.json").read_text())["metrics"]["accuracy"] >= 0.97


def striped(size, seed):
    """Three light bands across a noisy square."""
    bands = (np.arange(size) * 6 // size % 2 * 160).astype(np.uint8)
    return noise(size, size, 3, seed=seed) // 4 + bands[:, None, None]


@pytest.fixture
def stripes(tmp_path, no_loss_curve):
    """Settings that train on a folder of images, striped across or down."""
    for index in range(8):
        across = striped(12, seed=index)
        write_image(tmp_path / "data" / "across" / f"{index}.png", across)
        write_image(tmp_path / "data" / "down" / f"{index}.png", across.transpose(1, 0, 2))
    folder = {"dataset": "folder", "data_dir": tmp_path / "data", "model_family": "cifar", "image_size": 8}
    return {**folder, "micro_batch_size": 8, "gradient_accumulation_count": 2, "abs_learning_rate": 0.05}


def test_a_model_trained_on_folders_labels_new_files(tmp_path, stripes, capsys):
    across = striped(24, seed=9)[..., 0]
    write_image(tmp_path / "new" / "a.png", across.T)
    write_image(tmp_path / "new" / "b.png", across)
    assert run("train", tmp_path / "run", **stripes) == 0
    assert run("predict", tmp_path / "run", **stripes, predict_file=tmp_path / "new") == 0
    rows = json.loads((tmp_path / "run" / "predictions.json").read_text())["predictions"]
    assert [(row["file"][-5:], row["label"]) for row in rows] == [("a.png", "down"), ("b.png", "across")]
    assert rows[0]["probability"] + rows[0]["runners_up"][0]["probability"] == pytest.approx(1)
    assert "b.png  across  " in capsys.readouterr().out


@pytest.mark.thorough
def test_resume_is_exact_with_augmentation_and_mixing(tmp_path, stripes):
    settings = {**stripes, "num_train_steps": 4, "mixup_alpha": 0.2, "cutmix_lambda": 0.8, "validation": False}
    assert run("train", tmp_path / "whole", **settings) == 0
    for _ in range(2):
        assert run("train", tmp_path / "halves", "--stop-after", "2", **settings) == 0
    np.testing.assert_equal(read_weights(str(tmp_path / "halves")), read_weights(str(tmp_path / "whole")))


def test_a_damaged_image_is_named_without_a_traceback(tmp_path, stripes, capsys):
    (tmp_path / "data" / "down" / "3.png").write_text("not a picture")
    assert run("train", tmp_path / "run", **stripes) == 2
    message = capsys.readouterr().err
    assert "3.png is not an image" in message and "Traceback" not in message
