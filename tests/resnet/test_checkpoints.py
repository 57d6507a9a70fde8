"""Starting from a checkpoint of Graphcore's application."""

import numpy as np
import pytest

import resnet
from pipestages.run import Mode
from pipestages.run.weights import initialise, variables_by_name
from pipestages.tfcompat import tf
from tests.resnet.helpers import model_of

STEM = "all/stage0/conv0/weight"


def graphcores_resnet11(channels):
    """The shapes of its variables, written out."""
    shapes = {STEM: (3, 3, channels, 16), "all/fc1/weight": (256, 10), "all/fc1/bias": (10,)}
    norms = {"all/stage0/bn0": 16}
    for stage, inputs, width in [(1, 16, 16), (2, 64, 32), (3, 128, 64)]:
        kernels = {
            "1": (1, 1, inputs, width),
            "2": (3, 3, width, width),
            "3": (1, 1, width, 4 * width),
            "1sc": (1, 1, inputs, 4 * width),
        }
        for suffix, shape in kernels.items():
            shapes[f"all/stage{stage}/unit1/conv{suffix}/weight"] = shape
            norms[f"all/stage{stage}/unit1/bn{suffix.replace('1sc', 'sc')}"] = shape[-1]
    for part in ("gamma", "beta", "moving_mean", "moving_variance"):
        shapes.update({f"{norm}/batch_norm/{part}": (size,) for norm, size in norms.items()})
    return shapes


def save(tensors, folder):
    with tf.Graph().as_default(), tf.Session() as session:
        saver = tf.train.Saver({name: tf.Variable(tensor) for name, tensor in tensors.items()})
        session.run(tf.global_variables_initializer())
        return saver.save(session, str(folder / "ckpt"), global_step=100)


@pytest.mark.parametrize("channels", [pytest.param(3, marks=pytest.mark.thorough), 4])
def test_every_variable_of_a_half_precision_bottleneck_resnet_is_loaded(tmp_path, channels):
    random = np.random.RandomState(0)
    theirs = {name: random.rand(*shape).astype(np.float16) for name, shape in graphcores_resnet11(channels).items()}
    opts = {"dataset": "cifar-10", "model_size": 11}
    model = model_of(**opts, init_checkpoint=save(theirs, tmp_path))
    with tf.Graph().as_default(), tf.Session() as session:
        resnet.staged_model(opts, is_training=False)[0](tf.zeros([1, 8, 8, 3]))
        initialise(session, model, Mode.EVAL, None)
        np.testing.assert_equal(session.run(variables_by_name()), {**theirs, STEM: theirs[STEM][:, :, :3]})
