import functools

import numpy as np

from bert import data
from bert.program import network
from pipestages.run import Mode
from pipestages.run.job import load_model
from pipestages.tfcompat import tf

TINY = {
    "model": "bert",
    "vocab_size": 23,
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 12,
    "max_position_embeddings": 16,
    "seq_length": 12,
    "max_predictions_per_seq": 3,
    "groupbert_conv_group_size": 4,
    "hidden_dropout_prob": 0,
    "attention_probs_dropout_prob": 0,
    "glue_dropout_prob": 0,
}


def tiny(**settings):
    return load_model(TINY, settings)


def examples(config, count=4):

    shape = data.Shape(config["seq_length"], config["vocab_size"], 3, config["static_mask"], 2, 16)
    return _generated(config["task"], shape, count)


@functools.lru_cache(maxsize=None)
def _generated(task, shape, count):
    return data.generated(task, shape, count=count).arrays()


def padded(batch, lengths):
    mask = (np.arange(batch["input_ids"].shape[1]) < np.array(lengths)[:, None]).astype(np.int32)
    result = {**batch, "input_mask": mask}
    if "masked_lm_positions" in batch:
        result["masked_lm_positions"] = batch["masked_lm_positions"] % min(lengths)
    return result


def variable_shapes(config, mode=Mode.PREDICT):
    with tf.Graph().as_default():
        specs = tiny(task=config["task"]).serving_inputs()
        network(config, mode)(**{name: tf.zeros([1, *spec.shape], tf.int32) for name, spec in specs.items()})
        return {variable.op.name: tuple(variable.shape.as_list()) for variable in tf.global_variables()}


def random_weights(shapes, seed=0):
    """Far larger than a new model's, and with no zero bias, so that every term shows in the results."""
    random = np.random.RandomState(seed)
    return {name: random.normal(0, 0.5, shapes[name]).astype(np.float32) for name in sorted(shapes)}


def run_plainly(model, batch, *inputs):
    """The outputs of a network that is not pipelined, and the random weights that it had."""
    with tf.Graph().as_default(), tf.Session() as session:
        outputs = model(*map(tf.constant, inputs), **{name: tf.constant(value) for name, value in batch.items()})
        variables = {variable.op.name: variable for variable in tf.global_variables()}
        weights = random_weights({name: variable.shape.as_list() for name, variable in variables.items()})
        load(session, weights)
        return session.run(outputs), weights


def load(session, weights):
    variables = [variable for variable in tf.global_variables() if variable.op.name in weights]
    session.run(
        [variable.initializer for variable in variables],
        {variable.initializer.inputs[1]: weights[variable.op.name] for variable in variables},
    )


def assert_close(actual, expected, tolerance=1e-5):
    assert sorted(actual) == sorted(expected)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=tolerance, atol=tolerance, err_msg=name)
