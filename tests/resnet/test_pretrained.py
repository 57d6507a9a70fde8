import json

import numpy as np
import pytest
from PIL import Image

from pipestages.errors import UserError
from pipestages.run import Config
from pipestages.run.storage import hub
from resnet.data.loaders import preprocess_of
from resnet.model import MODEL
from tests.resnet.helpers import model_of, noise

CONFIG = {"model_type": "resnet", "layer_type": "basic", "depths": [1, 1, 1, 1], "hidden_sizes": [64, 128, 256, 512]}
SETTINGS = {"dataset": "imagenet", "model_size": 10, "variant": "torchvision", "batch_norm": True, "num_classes": 2}


def test_tensors_are_renamed_and_transposed_and_a_classifier_of_another_size_is_left_out(tmp_path):
    pytest.importorskip("safetensors")
    kernel, vector, matrix = (noise(*shape).astype(np.float32) for shape in [(5, 4, 3, 2), (5,), (2, 512)])
    tensors = {
        "resnet.embedder.embedder.convolution.weight": kernel,
        "resnet.embedder.embedder.normalization.num_batches_tracked": np.zeros(1, np.int64),
        "resnet.encoder.stages.1.layers.0.shortcut.convolution.weight": kernel,
        "resnet.encoder.stages.1.layers.0.shortcut.normalization.weight": vector,
        "encoder.stages.3.layers.0.layer.0.normalization.running_var": vector,
        "classifier.1.weight": matrix,
    }
    hub.write_model(tmp_path, CONFIG, tensors)
    expected = {
        "all/stage0/conv0/weight": np.einsum("oihw->hwio", kernel),
        "all/stage2/unit1/conv1sc/weight": np.einsum("oihw->hwio", kernel),
        "all/stage2/unit1/bnsc/batch_norm/gamma": vector,
        "all/stage4/unit1/bn1/batch_norm/moving_variance": vector,
        "all/fc1/weight": matrix.T,
    }
    settings = {**SETTINGS, "init_checkpoint": str(tmp_path)}
    np.testing.assert_equal(model_of(**settings).initial_weights({}), expected)
    assert "all/fc1/weight" not in model_of(**{**settings, "num_classes": 3}).initial_weights({})


@pytest.mark.parametrize(
    "theirs, ours, message",
    [
        ({}, {"variant": "graphcore", "batch_norm": False}, "Set variant=torchvision, batch_norm=true"),
        ({"depths": [2, 2, 2, 2]}, {}, "Set model_size=18"),
        ({"depths": [9, 1, 1, 1]}, {}, "no model_size"),
        ({"downsample_in_bottleneck": True}, {}, "downsample_in_bottleneck"),
        ({"model_type": "bert"}, {}, "only 'resnet'"),
        ({"num_channels": 1}, {}, "num_channels 1"),
        ({"layer_type": "preactivation"}, {}, "layer_type"),
    ],
)
def test_weights_of_another_network_are_refused(tmp_path, theirs, ours, message):
    (tmp_path / "config.json").write_text(json.dumps({**CONFIG, **theirs}))
    with pytest.raises(UserError, match=message):
        model_of(**{**SETTINGS, **ours}, init_checkpoint=str(tmp_path)).initial_weights({})


def imported(folder, processor=None, theirs=(), **ours):
    (folder / "config.json").write_text(json.dumps({**CONFIG, **dict(theirs)}))
    if processor is not None:
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return MODEL(Config.parse(MODEL.keys, {"dataset": "imagenet", "init_checkpoint": folder, **ours}))


def test_the_network_and_the_classes_come_from_the_folder(tmp_path):
    config = imported(tmp_path, theirs={"id2label": {"0": "dog", "1": "cat"}}).config
    assert {name: config[name] for name in SETTINGS} == SETTINGS and config["normalise_input"]


def test_a_classifier_follows_the_classes_names_and_is_refused_for_another_problem(tmp_path):
    pytest.importorskip("safetensors")
    hub.write_model(tmp_path, CONFIG, {"classifier.1.bias": np.array([1.0, 2.0])})
    model = imported(tmp_path, theirs={"id2label": {"0": "Dog", "1": "Cat"}}, class_names="cat,dog")
    assert model.initial_weights({})["all/fc1/bias"].tolist() == [2, 1]
    with pytest.raises(UserError, match="lacks all/stage0/conv0/weight"):
        model.initial_weights({"all/stage0/conv0/weight": (7, 7, 3, 64)})
    with pytest.raises(UserError, match="problem_type 'multi_label_classification'"):
        imported(tmp_path, theirs={"problem_type": "multi_label_classification"}, num_classes=2).initial_weights({})


PICTURE = Image.fromarray(noise(47, 61, 3))
BICUBIC = np.asarray(PICTURE.resize((46, 36), Image.BICUBIC))[2:34, 7:39]
CONVNEXT = {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}}
# A processor's file, the pixels that it keeps of PICTURE, and what it takes off them and divides them by.
PROCESSORS = {
    "older": (
        {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 32, "image_mean": [0, 0.2, 0.4], "image_std": 1},
        BICUBIC,
        ([0, 51, 102], 255),
    ),
    "defaults": (CONVNEXT, BICUBIC, (127.5, 127.5)),
    "not normalised": ({**CONVNEXT, "do_normalize": False, "rescale_factor": 0.5}, BICUBIC, (0, 2)),
    "not rescaled": ({**CONVNEXT, "do_rescale": False}, BICUBIC, (0.5, 0.5)),
    "cropped": (
        {**CONVNEXT, "crop_pct": 0.5, "resample": 2},
        np.asarray(PICTURE.resize((83, 64), Image.BILINEAR))[16:48, 25:57],
        (127.5, 127.5),
    ),
    "large": ({**CONVNEXT, "size": 384}, np.asarray(PICTURE.resize((384, 384), Image.BICUBIC)), (127.5, 127.5)),
    "ViT": (
        {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}},
        np.asarray(PICTURE.resize((32, 32), Image.BILINEAR)),
        (127.5, 127.5),
    ),
}


def assert_prepared(found, name):
    _, pixels, (mean, deviation) = PROCESSORS[name]
    np.testing.assert_allclose(found * deviation + mean, pixels, atol=1e-3)


@pytest.mark.parametrize("name", PROCESSORS)
def test_images_are_prepared_as_the_folder_says(tmp_path, name):
    assert_prepared(preprocess_of(imported(tmp_path, PROCESSORS[name][0]).config)([PICTURE], None)[0], name)


@pytest.mark.parametrize("name", PROCESSORS)
def test_transformers_prepares_them_alike(tmp_path, name):
    transformers = pytest.importorskip("transformers", minversion="5")
    imported(tmp_path, PROCESSORS[name][0])
    processor = getattr(transformers, f"{'ViT' if name == 'ViT' else 'ConvNext'}ImageProcessorPil")
    assert_prepared(processor.from_pretrained(tmp_path)(PICTURE)["pixel_values"][0].transpose(1, 2, 0), name)


@pytest.mark.parametrize(
    "processor, message",
    [
        ({"image_processor_type": "CLIPImageProcessor"}, "image_processor_type CLIPImageProcessor"),
        ({"do_resize": False}, "do_resize False"),
        ({"size": {"height": 32, "width": 48}}, "size is .*expected a square"),
        ({"size": 32, "do_center_crop": True, "crop_size": 16}, "do_center_crop"),
        ({"image_std": [1, 0, 1]}, "image_std"),
    ],
)
def test_a_processor_that_cannot_be_followed_is_refused(tmp_path, processor, message):
    with pytest.raises(UserError, match=message):
        imported(tmp_path, processor)


def test_a_saved_run_keeps_its_preprocessing(tmp_path):
    model = imported(tmp_path, CONVNEXT)
    older = {name: value for name, value in model.config.items() if name not in ("image_mean", "crop_pct", "resample")}
    kept = model.kept_settings({**older, "image_size": 224, "normalise_input": False})
    assert [kept[name] for name in ("image_size", "normalise_input", "image_mean", "resample")] == [
        224,
        False,
        None,
        None,
    ]
