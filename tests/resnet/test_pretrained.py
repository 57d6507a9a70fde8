import json

import numpy as np
import pytest

from pipestages.errors import UserError
from pipestages.run.storage import hub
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
    ],
)
def test_weights_of_another_network_are_refused(tmp_path, theirs, ours, message):
    (tmp_path / "config.json").write_text(json.dumps({**CONFIG, **theirs}))
    with pytest.raises(UserError, match=message):
        model_of(**{**SETTINGS, **ours}, init_checkpoint=str(tmp_path)).initial_weights({})
