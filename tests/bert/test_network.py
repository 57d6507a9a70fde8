"""`build_network` against a loop without a pipeline."""

import logging

import numpy as np
import pytest

import bert
import pipestages as ps
from bert.program import network
from pipestages.errors import UserError
from pipestages.run import Mode
from pipestages.tfcompat import tf
from tests.bert.helpers import TINY, assert_close, examples, load, random_weights, run_plainly, tiny

TIED = {
    "pipeline_stages": [["emb", "pos"], ["hid"], ["mlm", "nsp"]],
    "device_mapping": [0, 1, 0],
    "num_hidden_layers": 1,
}
RATE = 0.1


def pipelined(settings, arrays, steps=1, is_training=True, **keywords):
    """The outfeed and the weights, which start as `run_plainly`'s do. Micro-batches hold two examples."""
    with tf.Graph().as_default():
        infeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices(arrays).batch(2, drop_remainder=True))
        outfeed = ps.OutfeedQueue()
        rate = RATE if is_training else None
        op = bert.build_network(
            infeed, outfeed, steps, opts=settings, learning_rate=rate, is_training=is_training, **keywords
        )
        variables, results = {v.op.name: v for v in tf.trainable_variables()}, outfeed.dequeue()
        with ps.Session() as session:
            session.run([tf.global_variables_initializer(), infeed.initializer])
            load(session, random_weights({name: variable.shape.as_list() for name, variable in variables.items()}))
            session.run(op)
            return session.run([results, variables])


def plain_sgd(config, arrays, steps):
    """The mean loss of each step and the final weights, with gradients averaged over a step's micro-batches."""
    with tf.Graph().as_default(), tf.Session() as session:
        fields = {name: tf.placeholder(column.dtype, [2, *column.shape[1:]]) for name, column in arrays.items()}
        loss = network(config, Mode.TRAIN)(RATE, **fields)[0]
        variables = {v.op.name: v for v in tf.trainable_variables()}
        gradients = dict(zip(variables, map(tf.convert_to_tensor, tf.gradients(loss, list(variables.values())))))
        weights, losses = random_weights({name: v.shape.as_list() for name, v in variables.items()}), []
        for step in np.arange(len(arrays["input_ids"])).reshape(steps, -1, 2):
            load(session, weights)
            runs = [session.run([loss, gradients], {fields[n]: arrays[n][rows] for n in fields}) for rows in step]
            weights = {name: w - RATE * np.mean([run[1][name] for run in runs], axis=0) for name, w in weights.items()}
            losses.append(np.mean([run[0] for run in runs]))
        return losses, weights


@pytest.mark.parametrize(
    "settings",
    [
        {**TIED, "gradient_accumulation_count": 4, "static_mask": True, "loss_scaling": 64},
        {**TIED, "gradient_accumulation_count": 2, "replicas": 2, "pipeline_schedule": "Grouped",
         "enable_recomputation": True},
        {"groupbert": True, "groupbert_conv_kernel_size": 3, "groupbert_ffn_output_groups": 2, "trim_padding": True,
         "num_hidden_layers": 1, "task": "squad", "gradient_accumulation_count": 4,
         "pipeline_stages": [["emb", "pos"], ["hid", "loc"]]},
    ],
    ids=["tied table", "replicas", "groupbert"],
)  # fmt: skip
def test_training_leaves_the_weights_of_a_plain_loop(settings):
    config = tiny(**settings).config
    arrays = examples(config, 16)
    losses, weights = plain_sgd(config, arrays, steps=2)
    outfed, trained = pipelined({**TINY, **settings, "optimizer": "sgd"}, arrays, steps=2)
    assert_close(trained, weights)
    count = config["gradient_accumulation_count"]
    np.testing.assert_allclose(outfed[0].reshape(2, -1).mean(axis=1) / count, losses, rtol=1e-5)
    np.testing.assert_allclose(outfed[-1] / count, RATE, rtol=1e-6)


def test_inference_takes_the_architecture_from_bert_config(caplog):
    caplog.set_level(logging.INFO)
    config = tiny(task="squad", hidden_act="relu").config
    arrays = examples(config)
    opts = {"task": "SQuAD", "seq_length": 12, "gradient_accumulation_count": 2, "device_mapping": [1, 0]}
    outfed, _ = pipelined(opts, arrays, is_training=False, bert_config=bert.BertConfig.from_settings(config))
    expected, _ = run_plainly(network(config, Mode.PREDICT), arrays)
    assert_close({name: rows.reshape(4, 12) for name, rows in outfed.items()}, expected)
    assert "Stage 1 is on device 0: hid1, loc" in caplog.text


def test_options_reach_the_pipeline(monkeypatch, caplog):
    monkeypatch.setattr(ps, "pipeline", lambda **keywords: keywords, raising=False)
    opts = {"available_memory_proportion": ["0.1", 0.2], "partials_type": "half", "variable_offloading": False}
    opts.update(recomputation_mode="RecomputeThenBackpropagate", pipeline_schedule=ps.PipelineSchedule.Grouped)
    opts.update(precision_policy="float16")
    keywords = bert.build_network(None, None, opts={**TINY, **TIED, **opts}, learning_rate=RATE)
    for direction in ("forward", "backward"):
        options = keywords[f"{direction}_propagation_stages_poplar_options"]
        assert [stage.matmul_options["availableMemoryProportion"] for stage in options] == ["0.1", "0.2", "0.1"]
        assert {stage.convolution_options["partialsType"] for stage in options} == {"half"}
    assert keywords["offload_weight_update_variables"] is False
    assert keywords["recomputation_mode"] == "RecomputeThenBackpropagate"
    assert keywords["pipeline_schedule"] == "Grouped"
    assert keywords["precision"].autocast == "float16"
    assert caplog.text.count("no effect on this back end: available_memory_proportion, partials_type") == 1


def test_new_weights_depend_on_the_seed_and_not_on_the_cuts():
    def new_weights(**settings):
        config = tiny(**settings).config
        batch = examples(config)
        with tf.Graph().as_default(), tf.Session() as session:
            network(config, Mode.EVAL)(**{name: tf.constant(column) for name, column in batch.items()})
            session.run(tf.global_variables_initializer())
            return session.run({variable.op.name: variable for variable in tf.global_variables()})

    weights, name = new_weights(), "bert/pooler/dense/kernel"
    assert_close(new_weights(pipeline_stages=[["emb"], ["emb", "pos", "hid", "hid", "mlm", "mlm", "nsp"]]), weights, 0)
    assert not np.allclose(new_weights(seed=1)[name], weights[name])
    assert not np.allclose(weights["cls/predictions/transform/dense/kernel"], weights[name])


def test_bad_arguments_are_named():
    with pytest.raises(UserError, match="needs a learning_rate"):
        bert.build_network(None, None, opts=TINY)
    with pytest.raises(UserError, match="BertConfig or a mapping, not a str"):
        bert.build_network(None, None, bert_config="bert_config.json", is_training=False)
    with pytest.raises(UserError, match=r"hidden_size \(9\) must be a multiple"):
        bert.build_network(None, None, bert_config={"hidden_size": 9}, opts=TINY, is_training=False)
