import math

import numpy as np
import pytest

from pipestages.base.documents import read_mapping
from pipestages.cli.plan import plan
from pipestages.errors import UserError
from pipestages.run import Mode
from pipestages.run.job import load_job
from resnet.settings import training_config
from tests.resnet.helpers import model_of, noise, write_idx

SPLITS = ["stage2/unit1", "fc1"]


def test_defaults_follow_the_family():
    names = ("model_size", "micro_batch_size", "epochs", "batch_norm", "weight_decay", "image_size", "num_classes")
    cifar, imagenet = (model_of(dataset=name, model_size=None).config for name in ("cifar-100", "imagenet"))
    assert [cifar[name] for name in names] == [20, 32, 160, True, 1e-6, 32, 100]
    assert [imagenet[name] for name in names] == [18, 4, 100, False, 1e-4, 224, 1000]


@pytest.mark.parametrize(
    "settings, devices",
    [
        ({}, [0, 1, 2]),
        ({"shards": 3}, [0, 1, 2]),
        ({"shards": 1, "pipeline_schedule": "sequential"}, [0, 0, 0]),
        ({"device_mapping": [0, 1, 0]}, [0, 1, 0]),
        ({"pipeline": False}, [0]),
        ({"shards": 2, "pipeline_schedule": "Looped"}, [0, 1, 0]),
        ({"shards": 2, "pipeline_schedule": "ZeroBubbleV", "pipeline_splits": ["stage1/unit1", *SPLITS]}, [0, 1, 1, 0]),
    ],
)
def test_stages_are_placed_by_shards_or_by_device_mapping(settings, devices):
    model = model_of(**{"pipeline_splits": SPLITS, **settings})
    assert list(model.program(Mode.EVAL, None).device_mapping) == devices


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"dataset": None}, "names no dataset"),
        ({"model_size": 50}, "depths 8, 11, 14, 20"),
        ({"shards": 2, "pipeline_splits": SPLITS}, "needs 1 pipeline_splits, but there are 2"),
        ({"shards": 1, "pipeline_splits": SPLITS}, "Sequential"),
        ({"shards": 2, "pipeline_splits": SPLITS, "pipeline_schedule": "ZeroBubbleV"}, "two stages for each shard"),
        ({"device_mapping": [0, 1], "pipeline_splits": SPLITS}, "3 stages, but device_mapping lists 2"),
        ({"batch_norm": True, "group_norm": True}, "Exactly one"),
        ({"group_norm": True, "groups": 32}, "16 channels"),
        ({"BN_span": 2, "replicas": 3}, "BN_span is 2"),
        ({"mixup_alpha": 0.2, "micro_batch_size": 1}, "at least 2"),
        ({"class_names": ["a", "b"], "num_classes": 3}, "2 classes have names"),
        ({"dataset": "folder"}, "set data_dir"),
        ({"steps_per_rate": 6, "device_iterations": 4}, "multiple of 4"),
        ({"weight_avg_exp": [0.97]}, "not supported"),
    ],
)
def test_contradictions_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        model_of(**settings)


def test_a_key_that_another_disables_is_reported(caplog):
    model_of(momentum=0.5, generated_data=True, mixup_alpha=0.2)
    assert "No effect while generated_data is True: mixup_alpha." in caplog.text
    assert "No effect while optimiser is SGD: momentum." in caplog.text


def test_a_comma_separates_images_unless_it_is_in_a_file_s_name(tmp_path):
    (tmp_path / "Paris, 2019.jpg").touch()
    assert len(model_of(predict_file=str(tmp_path / "Paris, 2019.jpg")).config["predict_file"]) == 1
    assert model_of(predict_file="a.jpg,b.jpg").config["predict_file"] == ["a.jpg", "b.jpg"]


def test_an_epoch_is_as_long_as_the_data_or_else_as_published(tmp_path):
    settings = {"dataset": "mnist", "data_dir": str(tmp_path), "epochs": 3, "micro_batch_size": 5, "replicas": 2}
    assert model_of(**settings).train_steps() == 18_000
    write_idx(tmp_path, noise(40, 4, 4), np.zeros(40))
    assert model_of(**settings).train_steps() == 12
    assert model_of(**settings, iterations=7).train_steps() == 7
    assert model_of(**settings, ckpts_per_epoch=2).steps_per_checkpoint() == 2
    assert model_of(**settings, epochs_per_ckpt=2).steps_per_checkpoint() == 8
    assert model_of(**settings, epochs_per_ckpt=0).steps_per_checkpoint() == 0


@pytest.mark.parametrize(
    "settings, rates",
    [
        ({}, {0: 0, 250: 0.78125 * 0.05, 5000: 0.78125, 50_000: 0.078125, 75_000: 0.0078125}),
        ({"lr_schedule": "cosine", "abs_learning_rate": 2}, {25_000: 1 + math.sqrt(0.5), 50_000: 1}),
        ({"lr_schedule": "polynomial_decay_lr", "abs_learning_rate": 4, "abs_end_learning_rate": 0}, {52_500: 1}),
        ({"lr_schedule": "exponential", "abs_learning_rate": 1, "lr_drops": 4, "lr_decay_rate": 0.5}, {60_000: 0.25}),
    ],
)
def test_rates_over_100_epochs_of_1000_steps(settings, rates):
    model = model_of(dataset="cifar-10", epochs=100, micro_batch_size=5, pipeline_depth=5, replicas=2, **settings)
    assert {step: model.learning_rate(step) for step in rates} == pytest.approx(rates)


@pytest.mark.parametrize(
    "settings, middles",
    [
        ({}, {0: 0, 7: 7}),
        ({"device_iterations": 10}, {0: 5, 9: 5, 10: 15}),
        ({"device_iterations": 10**5, "logs_per_epoch": 20}, {0: 50, 99: 50, 100: 150}),
        ({"logs_per_epoch": 20}, {0: 50, 99: 50, 100: 150}),
        ({"logs_per_epoch": 1}, {0: 500, 1000: 1500}),
        ({"logs_per_epoch": 1, "num_train_steps": 1020}, {999: 500, 1000: 1010}),
        ({"logs_per_epoch": 1, "steps_per_rate": 2}, {0: 1, 1: 1, 2: 3}),
        ({"device_iterations": 10, "steps_per_rate": 0}, {0: 0, 10: 10}),
    ],
)
def test_the_rate_is_that_of_the_middle_of_graphcores_call(settings, middles):
    ramp = {"lr_schedule": "constant", "abs_learning_rate": 2000, "warmup_epochs": 1}  # the rate is the step
    model = model_of(dataset="cifar-10", micro_batch_size=25, **ramp, **settings)
    assert {step: model.learning_rate(step) for step in middles} == pytest.approx(middles)


@pytest.mark.parametrize(
    "settings, decays",
    [
        ({"dataset": "digits"}, (0, 1e-6)),
        ({"dataset": "imagenet"}, (0, 1e-4)),
        ({"dataset": "imagenet", "weight_decay": 0.5}, (0.5, 1e-4)),
        ({"dataset": "imagenet", "weight_decay": 0.5, "lars_weight_decay": 0}, (0.5, 0.5)),
        ({"dataset": "imagenet", "lars_weight_decay": 0}, (0, 0)),
        ({"dataset": "imagenet", "lars_weight_decay": 0.25}, (0, 0.25)),
    ],
)
def test_lars_has_graphcores_decays_in_a_config_and_in_a_script(settings, decays):
    settings = {"optimiser": "LARS", **settings}
    for config in (model_of(**settings, model_size=None).config, training_config(settings)):
        assert (config["weight_decay"], config["lars_weight_decay"]) == decays


@pytest.mark.parametrize("name", ["digits", "fashion-mnist", "cifar10", "resnet50", "resnet50-pretrained"])
def test_bundled_configs_have_two_stages_and_no_idle_key(name, caplog):
    offline = [{"init_checkpoint": None}]
    assert len(load_job(name, overrides=offline).model.program(Mode.TRAIN, 0.1).stages) == 2
    assert "effect" not in caplog.text


def test_graphcore_s_resnets_are_planned_and_its_other_models_refused(shared_data):
    path = shared_data / "graphcore-configs" / "cnns" / "configs.yml"
    entries = {name: entry["model"] for name, entry in read_mapping(path).items() if "model" in entry}
    assert list(entries.values()).count("resnet") == 12
    for name, model in entries.items():
        if model == "resnet":
            plan(load_job(str(path), name).model)
        else:
            with pytest.raises(UserError, match=f"'{model}'"):
                load_job(str(path), name)
    mlperf = load_job(str(path), "resnet50_mlperf_pod16_bs20").model
    assert (mlperf.train_steps(), mlperf.config["device_mapping"]) == (round(40 * 1_281_167 / 1920), [0] * 7)
    largest = load_job(str(path), "resnet50_mlperf_pod64_bs20").model
    assert largest.learning_rate(0) == pytest.approx(5.098 * 50 / round(5 * 1_281_167 / 2560))
