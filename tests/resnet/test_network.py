import numpy as np
import pytest

import resnet
from pipestages.errors import UserError
from pipestages.tfcompat import tf
from resnet.architecture import DEPTHS, Architecture
from resnet.layers import weightless_shortcut
from resnet.loss import calculate_loss, example_scores
from resnet.network import ResNet
from resnet.norms import BatchNorm, GroupNorm


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default():
        yield


def evaluate(tensors):
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        return session.run(tensors)


def build(size=32, **opts):
    x = tf.zeros([2, size, size, 3])
    for stage in resnet.staged_model(opts, is_training=False):
        x = stage(x)
    return {variable.op.name: variable for variable in tf.global_variables()}


def parameter_count(variables):
    return sum(variable.shape.num_elements() for name, variable in variables.items() if "moving" not in name)


def test_resnet18_has_its_published_size():
    assert parameter_count(build(dataset="imagenet", model_size=18, variant="torchvision")) == 11_689_512


def test_resnet50_has_its_published_size_and_its_units_without_a_projection_start_as_the_identity():
    variables = build(dataset="imagenet", model_size=50, batch_norm=True)
    assert parameter_count(variables) == 25_557_032
    gammas = {name: variable.initial_value for name, variable in variables.items() if name.endswith("gamma")}
    zero = {name for name, value in gammas.items() if not tf.get_static_value(value).any()}
    units = [(level, unit) for level, count in enumerate([3, 4, 6, 3], 1) for unit in range(2, count + 1)]
    assert zero == {f"all/stage{level}/unit{unit}/bn3/batch_norm/gamma" for level, unit in units}


def test_cifar_bottleneck_units_project_or_else_start_as_the_identity():
    variables = build(8, dataset="digits", model_size=29)
    firsts = {f"all/stage{level}/unit1" for level in (1, 2, 3)}
    assert {name[: -len("/conv1sc/weight")] for name in variables if "conv1sc" in name} == firsts
    last_gammas = {name: variable for name, variable in variables.items() if name.endswith("bn3/batch_norm/gamma")}
    assert len(last_gammas) == 9
    for name, gamma in last_gammas.items():
        assert (tf.get_static_value(gamma.initial_value) == ("/unit1/" in name)).all()


def test_weights_start_as_graphcores_do():
    variables = build(8, dataset="cifar-100", model_size=8)
    kernel, classifier = evaluate([variables["all/stage3/unit1/conv1/weight"], variables["all/fc1/weight"]])
    deviation, limit = (3 * 3 * 32) ** -0.5, (6 / (64 + 100)) ** 0.5
    assert kernel.std() == pytest.approx(deviation, rel=0.02)
    assert np.abs(kernel).max() == pytest.approx(2 * deviation / 0.8796, rel=0.01)  # cut off, then widened again
    assert (classifier.std(), np.abs(classifier).max()) == pytest.approx((limit / 3**0.5, limit), rel=0.02)


@pytest.mark.parametrize("family", DEPTHS)
def test_every_depth_counts_its_layers(family):
    for depth in DEPTHS[family]:
        assert 2 + sum(3 if unit.bottleneck else 2 for unit in Architecture(family, depth, 10).units()) == depth


def test_layers_and_variables_have_graphcore_s_names():
    layers = list(ResNet(Architecture("cifar", 8, 10), BatchNorm(True)).named_layers())
    assert layers[:3] == ["stage0", "stage1/unit1", "stage1/unit1/relu"] and layers[-2:] == ["reduce_mean", "fc1"]
    names = ["stage0/conv0/weight", "stage1/unit1/conv1sc/weight", "stage1/unit1/gnsc/GroupNorm/gamma", "fc1/bias"]
    assert {f"all/{name}" for name in names} <= set(build(dataset="imagenet", model_size=10))


def test_initial_weights_follow_the_seed_and_not_the_cuts():
    def weights(**opts):
        with tf.Graph().as_default():
            return evaluate(build(8, dataset="digits", model_size=8, **opts))

    whole = weights()
    np.testing.assert_equal(weights(pipeline_splits=["stage1/unit1/relu", "fc1"]), whole)
    assert not np.array_equal(weights(seed=1)["all/fc1/weight"], whole["all/fc1/weight"])


def test_a_wrong_split_lists_the_right_ones():
    with pytest.raises(UserError, match="stage3/unit1/relu, reduce_mean, fc1"):
        build(dataset="digits", model_size=8, pipeline_splits=["stage4/unit1"])


@pytest.mark.parametrize("interleaved, groups", [(False, [[0, 1, 2], [3, 4, 5]]), (True, [[0, 2, 4], [1, 3, 5]])])
def test_group_norm(interleaved, groups):
    x = np.random.RandomState(0).randn(2, 3, 4, 6).astype(np.float32) + np.arange(6, dtype=np.float32)
    result = evaluate(GroupNorm(2, interleaved)(tf.constant(x), "unit", "1"))
    for channels in groups:
        part = x[..., channels]
        centred = part - part.mean(axis=(1, 2, 3), keepdims=True)
        expected = centred / np.sqrt(part.var(axis=(1, 2, 3), keepdims=True) + 1.53e-5)
        np.testing.assert_allclose(result[..., channels], expected, atol=1e-5)


@pytest.mark.parametrize("label", [np.array([1], np.int32), np.array([[0, 1, 0]], np.float32)], ids=["class", "mixed"])
@pytest.mark.parametrize(
    "opts, weights",
    [
        ({}, [0, 1, 0]),
        ({"label_smoothing": 0.3}, [0.15, 0.7, 0.15]),
        ({"label_smoothing": 0.3, "smooth_over": "all"}, [0.1, 0.8, 0.1]),
    ],
)
def test_label_smoothing(label, opts, weights):
    logarithms = np.log(np.array([[0.2, 0.7, 0.1]], np.float32))
    expected = -logarithms[0] @ weights
    results = evaluate(calculate_loss(tf.constant(logarithms), tf.constant(label), opts))
    np.testing.assert_allclose(results, [expected, expected, 1], rtol=1e-5)


def test_top_five_counts_the_fifth_but_neither_the_sixth_nor_a_tie():
    logits = tf.constant([list(range(12))] * 3 + [[0] * 12], tf.float32)
    scores = evaluate(example_scores(logits, tf.constant([11, 7, 6, 3])))
    assert scores["accuracy"].tolist() == [1, 0, 0, 0]
    assert scores["top5_accuracy"].tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("size", [4, 5])
def test_a_weightless_shortcut_subsamples_and_appends_zeros(size):
    x = np.random.RandomState(0).randn(2, size, size, 3).astype(np.float32)
    given = tf.constant(x)
    shortcut = weightless_shortcut(given, 5, 2)
    result, gradient = evaluate([shortcut, tf.gradients(shortcut, given)[0]])
    np.testing.assert_array_equal(result, np.pad(x[:, ::2, ::2], [(0, 0)] * 3 + [(0, 2)]))
    assert (gradient[:, ::2, ::2] == 1).all() and gradient.sum() == x[:, ::2, ::2].size


@pytest.mark.parametrize("norm", [BatchNorm(True), GroupNorm(4)])
def test_half_precision_activations_leave_weights_gradients_and_logits_in_float32(norm):
    x, kinds = tf.zeros([2, 8, 8, 1]), []
    for layer in ResNet(Architecture("cifar", 8, 10), norm, dtype=tf.float16).named_layers().values():
        x = layer(x)
        kinds.append(x.dtype)
    assert kinds == [tf.float16] * 8 + [tf.float32]
    assert {gradient.dtype for gradient in tf.gradients(x, tf.trainable_variables())} == {tf.float32}
