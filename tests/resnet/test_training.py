import numpy as np
import pytest

import pipestages as ps
import resnet
from pipestages.errors import UserError
from pipestages.tfcompat import tf
from resnet.layers import Layers
from resnet.norms import BatchNorm

RATE, STEPS, DECAY = 0.1, 2, 0.05
IMAGES = np.random.RandomState(0).randn(16, 3, 4, 4, 2).astype(np.float32) + 0.5
LABELS = np.random.RandomState(1).randint(5, size=(16, 3)).astype(np.int32)


def small_model(opts):
    layers, norm = Layers(0, symmetric=False), BatchNorm(True, opts.get("BN_span", 1))
    return [
        lambda x: norm(layers.convolution(x, "unit/conv1", 3, 4), "unit", "1"),
        lambda x: layers.dense(tf.reduce_mean(tf.nn.relu(x), [1, 2]), "fc1", 5),
    ]


def pipelined(opts, model=small_model, images=IMAGES, labels=LABELS):
    """The variables after STEPS updates, and what was outfed."""
    with tf.Graph().as_default():
        infeed, outfeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices((images, labels))), ps.OutfeedQueue()
        op = resnet.basic_pipelined_training_step(model, opts, RATE, infeed, outfeed, STEPS)
        variables, outfed = {v.op.name: v for v in tf.trainable_variables()}, outfeed.dequeue()
        with ps.Session() as session:
            session.run([tf.global_variables_initializer(), infeed.initializer])
            session.run(op)
            return session.run(variables), session.run(outfed)


def by_hand(opts, rule, count, model=small_model, images=IMAGES):
    """A plain loop with the update in NumPy: unscaled mean gradients, and moving statistics once per step."""
    with tf.Graph().as_default() as graph, tf.Session() as session:
        x = image = tf.placeholder(tf.float32, images.shape[1:])
        label = tf.placeholder(tf.int32, LABELS.shape[1:])
        for stage in model(opts):
            x = stage(x)
        loss = resnet.calculate_loss(x, label, opts)[0]
        variables = {v.op.name: v for v in tf.trainable_variables()}
        norms = [op for op in graph.get_operations() if op.type.startswith("FusedBatchNorm")]
        moving = [name for name in variables if "moving" in name]
        fetches = dict(zip(moving, [output for op in norms for output in op.outputs[1:3]]))
        weights = [name for name in variables if name not in moving]
        fetches.update(zip(weights, tf.gradients(loss, [variables[name] for name in weights])))
        session.run(tf.global_variables_initializer())
        values, slots = session.run(variables), {name: {} for name in variables}
        for step in range(STEPS):
            batches = range(step * count, (step + 1) * count)
            results = [session.run(fetches, {image: images[index], label: LABELS[index]}) for index in batches]
            for name, w in values.items():
                mean = np.mean([result[name] for result in results], axis=0)
                decayed = mean + (0 if "beta" in name else DECAY * w)
                values[name] = 0.97 * w + 0.03 * mean if name in moving else w - rule(name, w, decayed, slots[name])
            loads = {name: variable.initializer for name, variable in variables.items()}
            session.run(loads, {load.inputs[1]: values[name] for name, load in loads.items()})
        return values


def sgd(name, w, g, slots):
    return RATE * g


def momentum(name, w, g, slots):
    slots["a"] = 0.9 * slots.get("a", 0) + g
    return RATE * slots["a"]


def rmsprop(name, w, g, slots):
    slots["square"] = 0.9 * slots.get("square", 1) + 0.1 * g * g
    return momentum(name, w, g / np.sqrt(slots["square"] + 1e-3), slots)


def lars(name, w, g, slots):
    if name.endswith("weight"):
        g = 0.5 * np.linalg.norm(w) / (np.linalg.norm(g) + 0.01 * np.linalg.norm(w)) * (g + 0.01 * w)
    return momentum(name, w, g, slots)


def assert_same(actual, expected):
    assert set(actual) == set(expected)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-5, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    "opts, rule, lr_scale",
    [
        ({"pipeline_schedule": "Grouped", "available_memory_proportion": [0.1, 0.2, 0.3, 0.4]}, sgd, 128),
        ({"optimiser": "momentum", "enable_recomputation": True, "disable_variable_offloading": True}, momentum, 128),
        ({"optimiser": "momentum", "lr_scale": 1, "replicas": 2, "pipeline_depth": 2}, momentum, 1),
        ({"optimiser": "momentum", "loss_scaling": "dynamic"}, momentum, 1),
        ({"optimiser": "RMSprop", "pipeline_schedule": "Sequential"}, rmsprop, 1),
        ({"optimiser": "LARS", "lars_eeta": 0.5, "lars_weight_decay": 0.01}, lars, 1),
    ],
)
def test_each_optimizer_and_the_moving_statistics_match_a_loop_by_hand(opts, rule, lr_scale):
    opts = {"pipeline_depth": 4, "loss_scaling": 128, "weight_decay": DECAY, "wd_exclude": ["beta"], **opts}
    variables, (loss, cross_entropy, _, rate) = pipelined(opts)
    assert_same(variables, by_hand(opts, rule, 4))
    np.testing.assert_allclose(rate, RATE / lr_scale)
    np.testing.assert_array_equal(loss, cross_entropy)
    assert loss.flat[0] == pytest.approx(np.log(5), rel=0.3)  # and so not scaled


def test_a_resnet_in_three_stages_matches_a_loop_by_hand():
    opts = {"dataset": "digits", "model_size": 8, "label_smoothing": 0.1}
    opts.update(pipeline_schedule=ps.PipelineSchedule.Grouped)
    opts.update(pipeline_depth=3, weight_decay=DECAY, wd_exclude=["beta"], loss_scaling=8)
    # Smaller images would leave the last norms three values each, which magnifies rounding.
    model, images = resnet.staged_model, np.random.RandomState(0).randn(16, 3, 8, 8, 2).astype(np.float32)
    variables, _ = pipelined({**opts, "pipeline_splits": ["stage1/unit1/relu", "stage3/unit1"]}, model, images)
    assert_same(variables, by_hand(opts, sgd, 3, model, images))


def test_a_precision_policy_rounds_the_step_and_leaves_the_decay_unscaled():
    opts = {"pipeline_depth": 4, "loss_scaling": 128, "weight_decay": DECAY, "wd_exclude": ["beta"]}
    variables, expected = pipelined({**opts, "precision_policy": "float16"})[0], by_hand(opts, sgd, 4)
    errors = [np.abs(variables[name] - expected[name]).max() for name in expected]
    assert 1e-6 < max(errors) < 1e-3


def test_batch_norm_over_two_replicas_is_batch_norm_over_twice_the_images():
    spanned, _ = pipelined({"pipeline_depth": 1, "replicas": 4, "BN_span": 2})
    joined, _ = pipelined({"pipeline_depth": 2}, images=IMAGES.reshape(8, 6, 4, 4, 2), labels=LABELS.reshape(8, 6))
    assert_same(spanned, joined)


@pytest.mark.parametrize(
    "opts, message",
    [
        ({"pipeline_depth": 2, "gradient_accumulation_count": 4}, "they are one setting"),
        ({"pipeline_depth": 2, "available_memory_proportion": [0.1, 0.2, 0.3]}, "3 values"),
        ({"pipeline_depth": 2, "pipeline_schedule": "Zigzag"}, "Grouped"),
        ({"pipeline_depth": 2, "optimiser": "adam"}, "optimiser is 'adam'"),
    ],
)
def test_wrong_opts_are_refused(opts, message):
    with pytest.raises(UserError, match=message):
        pipelined(opts)
