import json

import numpy as np
import pytest

from bert.optimizer import training
from bert.weights import names
from bert.weights.description import DROPOUTS
from pipestages.errors import UserError
from pipestages.run import Mode
from pipestages.run.job import load_model
from pipestages.run.storage import hub
from pipestages.run.weights import initialise
from pipestages.tfcompat import tf
from tests.bert.helpers import TINY, assert_close, random_weights, tiny, variable_shapes

LAYER = "bert/encoder/layer_0"
FUSED = f"{LAYER}/attention/self/kernel/qkv_weight"


@pytest.fixture(scope="module")
def shapes():
    return variable_shapes(tiny().config)


@pytest.fixture(scope="module")
def weights(shapes):
    return random_weights(shapes)


@pytest.fixture
def exported(weights, tmp_path):
    pytest.importorskip("safetensors")
    return tiny().export_weights(weights, tmp_path)


def save(tensors, folder):
    prefix = str(folder / "model.ckpt")
    with tf.Graph().as_default(), tf.Session() as session:
        session.run(tf.raw_ops.SaveV2(
            prefix=prefix, tensor_names=list(tensors), shape_and_slices=[""] * len(tensors),
            tensors=[tf.constant(tensor) for tensor in tensors.values()],
        ))  # fmt: skip
    return prefix


def imported(source, shapes=None, **settings):
    model = tiny(init_checkpoint=str(source), **settings)
    shapes = shapes or variable_shapes(model.config)
    return {name: tensor for name, tensor in model.initial_weights(shapes).items() if name in shapes}


def google_layout(weights):
    google = {name: tensor for name, tensor in weights.items() if "qkv" not in name}
    for name in set(weights) - set(google):
        scope = name[: -len("kernel/qkv_weight")]
        google[scope + "key/bias"] = np.ones(8, np.float32)
        for place, projection in enumerate(["query", "key", "value"]):
            google[f"{scope}{projection}/kernel"] = weights[name][:, 8 * place : 8 * place + 8]
    return google


def test_googles_checkpoint_loads_fused_or_split(weights, shapes, tmp_path):
    google = google_layout(weights)
    source = save({**google, "global_step": np.int64(9)}, tmp_path)
    assert_close(imported(source, shapes), weights, 0)
    assert_close(imported(source, use_qkv_split=True), {n: t for n, t in google.items() if "key/bias" not in n}, 0)


def test_googles_config_supplies_the_architecture_and_vocabulary(tmp_path):
    (tmp_path / "bert_config.json").write_text(json.dumps({"hidden_size": 6, "num_attention_heads": 3}))
    (tmp_path / "vocab.txt").write_text("[PAD]\n")
    config = load_model({"task": "SQuAD", "init_checkpoint": str(tmp_path / "bert_model.ckpt")}).config
    assert (config["hidden_size"], config["layer_norm_eps"], config["gelu_approximate"]) == (6, 1e-12, True)
    assert config["vocab_file"] == str(tmp_path / "vocab.txt")


def test_graphcores_checkpoint_loads(weights, shapes, tmp_path):
    halves = {name: tensor.astype(np.float16) for name, tensor in weights.items()}
    theirs = {name.replace("attention/output", "attention/projection"): tensor for name, tensor in halves.items()}
    for block, rows in enumerate(np.array_split(theirs.pop(names.WORD_TABLE), 11)):
        theirs[f"bert/embeddings/s{block}/word_embeddings"] = rows
    query, value = (theirs.pop(f"{LAYER}/attention/self/{name}/bias") for name in ("query", "value"))
    theirs[f"{LAYER}/attention/self/qkv_bias"] = np.concatenate([query, 0 * query, value])
    theirs["glue_loss/pooler/dense/bias"] = theirs["bert/pooler/dense/bias"]
    theirs["bert/pooler/dense/bias"] = np.zeros(8, np.float16)
    assert_close(imported(save(theirs, tmp_path), shapes, conventions="graphcore"), halves, 0)
    with pytest.raises(UserError, match="suggest the graphcore conventions"):
        imported(tmp_path, shapes)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"use_qkv_bias": False}, r"query/bias and 3 more would be lost \(set use_qkv_bias to true\)"),
        ({"use_attention_projection_bias": False}, "set use_attention_projection_bias to true"),
        ({"use_cls_layer": False, "use_prediction_bias": False}, "set use_cls_layer and use_prediction_bias to true"),
        ({"num_hidden_layers": 1}, "layer_1/.* would be lost"),
        ({"num_hidden_layers": 3}, "layer_2/.* would stay random"),
        ({"intermediate_size": 4}, r"intermediate/dense/bias is \(12,\), not \(4,\)"),
    ],
)
def test_a_mismatch_is_refused_unless_allowed(weights, tmp_path, caplog, settings, message):
    source, shapes = save(weights, tmp_path), variable_shapes(tiny(**settings).config)
    with pytest.raises(UserError, match=message):
        imported(source, shapes, **settings)
    loaded = imported(source, shapes, allow_checkpoint_mismatch=True, **settings)
    assert FUSED in loaded and all(loaded[name].shape == shapes[name] for name in loaded)
    assert "does not fit" in caplog.text


def test_fine_tuning_keeps_the_pooler_and_leaves_only_its_head_random(weights, tmp_path):
    shapes = variable_shapes(tiny(task="glue").config)
    loaded = imported(save(weights, tmp_path), shapes, task="glue", use_cls_layer=False)
    assert set(shapes) - set(loaded) == {"output_weights", "output_bias"}


def test_the_word_table_is_cut_or_padded(weights, tmp_path, caplog):
    source, table = save(weights, tmp_path), weights[names.WORD_TABLE]
    np.testing.assert_array_equal(imported(source, vocab_size=20)[names.WORD_TABLE], table[:20])
    wider = imported(source, vocab_size=25)
    np.testing.assert_array_equal(wider[names.WORD_TABLE], np.vstack([table, np.zeros((2, 8))]))
    assert np.exp(wider[names.WORD_BIAS][23:]).max() < 1e-30
    assert "is cut" in caplog.text and "is padded" in caplog.text


@pytest.mark.parametrize(
    "task, counter, dtype, carried",
    [
        ("pretraining", True, np.float32, True),
        ("pretraining", False, np.float32, False),
        ("pretraining", True, np.float16, False),
        ("glue", True, np.float32, False),
    ],
)
def test_only_pretraining_carries_on_with_the_moments(weights, shapes, tmp_path, task, counter, dtype, carried):
    state = {f"{name}/adam_{moment}": tensor.astype(dtype) for name, tensor in weights.items() for moment in "mv"}
    state["adam_step_counter"] = np.float32(7)
    wanted = {**shapes, **{name: tensor.shape for name, tensor in state.items()}}
    saved = {name: tensor for name, tensor in {**weights, **state}.items() if counter or tensor.ndim}
    assert_close(imported(save(saved, tmp_path), wanted, task=task), {**weights, **state} if carried else weights, 0)


@pytest.mark.parametrize("optimizer, prefix, t", [("adamw", "adam", 4), ("lamb", "lamb", 3)])
def test_the_update_after_graphcores_checkpoint_is_graphcores(weights, tmp_path, optimizer, prefix, t):
    """Its counter of 3 says that two updates are done. Its AdamW counts before it corrects, and its LAMB after."""
    state = {f"{name}/{prefix}_{moment}": abs(tensor) for name, tensor in weights.items() for moment in "mv"}
    source = save({**weights, **state, f"{prefix}_step_counter": np.array([3], np.int32)}, tmp_path)
    settings = {"conventions": "graphcore", "use_qkv_bias": True, "use_debiasing": True, "max_grad_norm": 0}
    model, name = tiny(init_checkpoint=source, optimizer=optimizer, **settings), "bert/pooler/dense/bias"
    with tf.Graph().as_default(), tf.Session() as session:
        bias = {n: tf.get_variable(n, w.shape, use_resource=True) for n, w in weights.items()}[name]
        loss = tf.reduce_sum(2 * bias)
        output = training(model.config).optimizer_function(["loss", "learning_rate"])(loss, tf.constant(0.1))
        update = output.opt.apply_gradients(output.opt.compute_gradients(loss, [bias]))
        initialise(session, model, Mode.TRAIN, None)
        session.run(update)
        found = session.run(bias)
    w = weights[name]
    m, v = 0.9 * abs(w) + 0.1 * 2, 0.999 * abs(w) + 0.001 * 4
    first, second = 1 - 0.9**t, 1 - 0.999**t
    by_adamw, by_lamb = np.sqrt(second) / first * m / (np.sqrt(v) + 1e-4), m / first / (np.sqrt(v / second) + 1e-4)
    np.testing.assert_allclose(w - found, 0.1 * (by_adamw if optimizer == "adamw" else by_lamb), rtol=1e-4)


def test_fine_tuning_drops_graphcores_counter(weights, shapes, tmp_path):
    source = save({**weights, "adam_step_counter": np.array([3], np.int32)}, tmp_path)
    assert_close(imported(source, {**shapes, "adam_step_counter": ()}, task="glue"), weights, 0)


def test_export_has_hugging_faces_names_and_loads_again(weights, shapes, exported):
    theirs = hub.read_weights(str(exported))
    np.testing.assert_array_equal(theirs["bert.encoder.layer.0.attention.self.key.weight"], weights[FUSED][:, 8:16].T)
    np.testing.assert_array_equal(theirs["bert.encoder.layer.0.attention.self.key.bias"], np.zeros(8))
    np.testing.assert_array_equal(theirs["cls.seq_relationship.weight"], weights["cls/seq_relationship/output_weights"])
    np.testing.assert_array_equal(
        theirs["bert.embeddings.LayerNorm.weight"], weights["bert/embeddings/LayerNorm/gamma"]
    )
    assert_close(imported(exported, shapes), weights, 0)
    config = load_model({"task": "SQuAD", "seq_length": 12, "init_checkpoint": str(exported)}).config
    assert (config["hidden_size"], config["layer_norm_eps"], config["use_qkv_bias"]) == (8, 1e-12, True)


def test_older_hugging_face_files_load(weights, shapes, exported):
    old = {
        name.replace("bert.", "").replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in hub.read_weights(str(exported)).items()
    }
    old["embeddings.position_ids"] = np.arange(16)[None]
    old["cls.predictions.decoder.weight"] = weights[names.WORD_TABLE]
    hub.write_model(exported, hub.read_config(str(exported)), old)
    assert_close(imported(exported, shapes), weights, 0)
    old["cls.predictions.decoder.weight"] = weights[names.WORD_TABLE] + 1
    hub.write_model(exported, hub.read_config(str(exported)), old)
    with pytest.raises(UserError, match="decoder/kernel would be lost"):
        imported(exported, shapes)


@pytest.mark.parametrize(
    "theirs, ours, message",
    [
        ({}, {"num_attention_heads": 4}, "num_attention_heads is 4, but the checkpoint was made with 2"),
        ({}, {"layer_norm_eps": 1e-3}, "layer_norm_eps is 0.001"),
        ({"hidden_act": "gelu_new"}, {"gelu_approximate": False}, "gelu_approximate is False"),
        ({"hidden_act": " GELU"}, {"gelu_approximate": True}, "gelu_approximate is True"),
        ({"hidden_act": "mish"}, {}, "hidden_act is 'mish'"),
        ({"model_type": "roberta"}, {}, "only 'bert' can be loaded"),
        ({"position_embedding_type": "relative_key"}, {}, "only 'absolute'"),
        ({"is_decoder": "true"}, {}, "is_decoder True"),
        ({"add_cross_attention": True}, {}, "add_cross_attention"),
        ({"pruned_heads": {"0": [1]}}, {}, "pruned_heads"),
        ({"auto_map": {"AutoModel": "own.Bert"}}, {}, "auto_map"),
        ({"quantization_config": {"load_in_8bit": True}}, {}, "quantization_config"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(tmp_path, theirs, ours, message):
    (tmp_path / "config.json").write_text(json.dumps({**TINY, "hidden_act": "gelu", **theirs}))
    with pytest.raises(UserError, match=message):
        tiny(init_checkpoint=str(tmp_path), **ours)


@pytest.mark.parametrize("before_head, expected", [(None, 0.3), (0.0, 0.0)])
def test_dropout_rates_are_the_models_unless_given_or_saved(tmp_path, before_head, expected):
    theirs = {"hidden_dropout_prob": 0.3, "attention_probs_dropout_prob": 0.2, "classifier_dropout": before_head}
    (tmp_path / "config.json").write_text(json.dumps({**theirs, "pruned_heads": {}, "use_qkv_bias": False}))
    model = load_model({"model": "bert", "init_checkpoint": str(tmp_path), "attention_probs_dropout_prob": 0.5})
    assert [model.config[name] for name in DROPOUTS] == [0.3, 0.5, expected] and model.config["use_qkv_bias"]
    older = dict.fromkeys(DROPOUTS, 0.1)
    assert model.kept_settings(older) == {"hidden_dropout_prob": 0.1, "glue_dropout_prob": 0.1}
    assert model.kept_settings({**older, "hub_commits": None}) == {}


def redescribed(folder, **changes):
    (folder / "config.json").write_text(json.dumps({**hub.read_config(str(folder)), **changes}))
    return folder


@pytest.fixture
def classifier(weights, tmp_path):
    """Makes the export of a classifier whose biases are 1, 2 and so on, and returns those that are imported."""
    pytest.importorskip("safetensors")

    def biases(task, count, **theirs):
        head = {"output_weights": np.ones((count, 8)), "output_bias": np.arange(count) + 1}
        folder = redescribed(tiny(task_name=task).export_weights({**weights, **head}, tmp_path), **theirs)
        shapes = {name: tensor.shape for name, tensor in {**weights, **head}.items()}
        return list(imported(folder, shapes, task_name=task).get("output_bias", ()))

    return biases


def test_a_classifiers_labels_are_put_in_the_tasks_order(classifier, caplog):
    assert classifier("mnli", 3, id2label={"0": "ENTAILMENT", "1": "NEUTRAL", "2": "CONTRADICTION"}) == [3, 1, 2]
    assert classifier("sst2", 2, id2label={"0": "Positive", "1": "Negative"}) == [2, 1]
    assert classifier("sst2", 2, id2label=None) == [1, 2] and "id2label" not in caplog.text
    assert classifier("rte", 2, id2label=None) == [1, 2] and "taken as entailment, not_entailment" in caplog.text


def test_a_head_for_another_problem_is_not_misread(classifier, exported, shapes):
    with pytest.raises(UserError, match="tie_word_embeddings is false"):
        imported(redescribed(exported, tie_word_embeddings=False), shapes)
    assert classifier("sst2", 2, architectures=["BertForTokenClassification"]) == []
    with pytest.raises(UserError, match="problem_type is multi_label_classification"):
        classifier("sst2", 2, problem_type="multi_label_classification")
