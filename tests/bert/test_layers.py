import numpy as np
import pytest

from bert import program
from bert.program import network
from pipestages.run import Mode
from pipestages.tfcompat import tf
from tests.bert.helpers import assert_close, examples, padded, run_plainly, tiny
from tests.bert.reference import Reference, rows_of, softmax

LENGTHS = [10, 5, 7, 9]
BIAS_FREE = {"use_attention_projection_bias": False, "use_cls_layer": False, "use_prediction_bias": False}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"conventions": "graphcore", "use_qkv_split": True, **BIAS_FREE},
        {"pipeline_stages": [["emb"], ["emb", "emb", "pos", "hid", "hid", "mlm"], ["mlm", "mlm", "nsp"]]},
        {"groupbert": True, "conventions": "graphcore"},
        {"groupbert": True, "groupbert_conv_kernel_size": 4, "groupbert_ffn_output_groups": 1, "trim_padding": True},
    ],
    ids=["bert", "graphcore", "table in blocks", "groupbert", "groupbert, other sizes, trimmed"],
)
def test_pretraining_losses_are_the_references(settings):
    config = tiny(**settings).config
    batch = padded(examples(config), LENGTHS)
    (loss, mlm_loss, nsp_loss, *_), weights = run_plainly(network(config, Mode.TRAIN), batch, 0.1)
    mlm, nsp = zip(*map(Reference(config, weights).pretraining_losses, rows_of(batch)))
    expected = sum(mlm) / batch["masked_lm_weights"].sum(), np.mean(nsp)
    np.testing.assert_allclose([mlm_loss, nsp_loss, loss], [*expected, sum(expected)], rtol=1e-5)


@pytest.mark.parametrize("trim_padding", [False, True])
def test_both_record_layouts_give_the_same_results(trim_padding):
    configs = [tiny(static_mask=static, trim_padding=trim_padding).config for static in (False, True)]
    plain, static = (run_plainly(network(config, Mode.EVAL), examples(config))[0] for config in configs)
    assert_close(static, plain)


@pytest.mark.parametrize("trim_padding", [False, True])
def test_span_logits_are_the_references(trim_padding):
    config = tiny(task="squad", trim_padding=trim_padding).config
    batch = padded(examples(config), LENGTHS)
    outputs, weights = run_plainly(network(config, Mode.PREDICT), batch)
    logits, reference = np.stack([outputs["start_logits"], outputs["end_logits"]], axis=2), Reference(config, weights)
    assert logits.shape == (4, 12, 2)
    for ours, example, length in zip(logits, rows_of(batch), LENGTHS):
        np.testing.assert_allclose(ours[:length], reference.logits(reference.encode(example), "cls/squad/"), atol=1e-5)
        assert (ours[length:] == -10000).all() == trim_padding


def test_span_loss_is_the_mean_of_start_and_end():
    config = tiny(task="squad").config
    batch = examples(config)
    logits, _ = run_plainly(network(config, Mode.PREDICT), batch)
    (loss, _), _ = run_plainly(network(config, Mode.TRAIN), batch, 0.1)
    chances = [softmax(logits[f"{side}_logits"])[range(4), batch[f"{side}_positions"]] for side in ("start", "end")]
    np.testing.assert_allclose(loss, -np.log(chances).mean(), rtol=1e-5)


@pytest.mark.parametrize("task_name, labels", [("mnli", np.int32([0, 2, 1, 2])), ("stsb", np.float32([0, 2.5, 5, 1]))])
def test_glue_heads_are_the_references(task_name, labels):
    config = tiny(task_name=task_name).config
    batch = {**padded(examples(config), LENGTHS), "label_ids": labels}
    outputs, weights = run_plainly(network(config, Mode.EVAL), batch)
    reference = Reference(config, weights)
    logits = np.array([reference.logits(reference.pooled(reference.encode(row))) for row in rows_of(batch)])
    loss = (logits[:, 0] - labels) ** 2 if task_name == "stsb" else -np.log(softmax(logits)[range(4), labels])
    assert_close(outputs, {"logits": logits, "loss": loss})


@pytest.mark.parametrize("key", ["hidden_dropout_prob", "attention_probs_dropout_prob", "glue_dropout_prob"])
def test_dropout_acts_only_in_training(key):
    batch = examples(tiny(task="glue").config)
    config = tiny(task="glue", num_hidden_layers=1, **{key: 0.5}).config
    (training_loss, _), _ = run_plainly(network(config, Mode.TRAIN), batch, 0.1)
    outputs, weights = run_plainly(network(config, Mode.EVAL), batch)
    reference = Reference(config, weights)
    np.testing.assert_allclose(
        outputs["logits"][0], reference.logits(reference.pooled(reference.encode(rows_of(batch)[0]))), atol=1e-5
    )
    assert training_loss != pytest.approx(outputs["loss"].mean(), rel=1e-5)


def test_float16_computation_follows_float32_and_keeps_lookups_sparse(monkeypatch):
    config = tiny(task="squad").config
    batch = examples(config)
    (expected, _), _ = run_plainly(network(config, Mode.TRAIN), batch, 0.1)
    monkeypatch.setattr(program, "_types", lambda config: (tf.float16, tf.float32))
    (loss, _), _ = run_plainly(network(config, Mode.TRAIN), batch, 0.1)
    assert loss != expected and loss == pytest.approx(expected, rel=0.01)
    with tf.Graph().as_default():
        loss, _ = network(config, Mode.TRAIN)(0.1, **{name: tf.constant(value) for name, value in batch.items()})
        table = tf.trainable_variables("bert/embeddings/word_embeddings")
        assert {variable.dtype for variable in tf.trainable_variables()} == {tf.float32}
        assert isinstance(tf.gradients(loss, table)[0], tf.IndexedSlices)
