"""Writes a BERT model in the Hugging Face layout."""

import json
from pathlib import Path
from typing import Any, Dict, Mapping, Optional, Sequence

import numpy as np

from bert.keys import GLUE, PRETRAINING, SQUAD
from bert.weights import names
from bert.weights.description import VOCABULARY
from bert.weights.names import Tensors
from pipestages.base.files import atomic_write, read_text
from pipestages.base.notices import report_once
from pipestages.run import Config
from pipestages.run.storage import hub

_CLASSES = {PRETRAINING: "BertForPreTraining", SQUAD: "BertForQuestionAnswering", GLUE: "BertForSequenceClassification"}
_SHARED_KEYS = (
    "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "type_vocab_size",
    "max_position_embeddings", "initializer_range", "hidden_dropout_prob", "attention_probs_dropout_prob",
    "layer_norm_eps",
)  # fmt: skip


def export_model(
    config: Config, weights: Mapping[str, np.ndarray], folder: Path, vocabulary: Optional[Path], labels: Sequence[str]
) -> None:
    """Writes a folder that `transformers` loads with `from_pretrained`, and that `init_checkpoint` takes."""
    tensors = names.from_tensorflow({name: tensor.astype(np.float32) for name, tensor in weights.items()})
    tensors.update(_zero_biases(tensors, config))
    model_class = _CLASSES[config["task"]]
    activation = config["feed_forward_act"] or config["hidden_act"]
    if config["task"] == PRETRAINING and not (config["use_cls_layer"] and activation == config["hidden_act"]):
        report_once("transformers cannot express this masked-word head, so the export leaves it out.")
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("cls/")}
        model_class = "BertModel"
    folder.mkdir(parents=True, exist_ok=True)
    if vocabulary is not None:
        _write_tokenizer(config, vocabulary, folder)
    description: Dict[str, Any] = {
        **{name: config[name] for name in _SHARED_KEYS},
        "model_type": "bert",
        "architectures": [model_class],
        "hidden_act": "gelu_new" if activation == "gelu" and config["gelu_approximate"] else activation,
        "classifier_dropout": config["glue_dropout_prob"],
    }
    if labels:
        description["id2label"] = {str(number): label for number, label in enumerate(labels)}
        description["label2id"] = {label: number for number, label in enumerate(labels)}
    hub.write_model(folder, description, names.to_hugging_face(tensors))


def _zero_biases(tensors: Tensors, config: Config) -> Tensors:
    """The biases that transformers always has, where this model has none."""
    sizes = {name[: -len("kernel")] + "bias": t.shape[1] for name, t in tensors.items() if name.endswith("/kernel")}
    if config["task"] == PRETRAINING:
        sizes[names.WORD_BIAS] = config["vocab_size"]
    return {name: np.zeros(size, np.float32) for name, size in sizes.items() if name not in tensors}


def _write_tokenizer(config: Config, vocabulary: Path, folder: Path) -> None:
    words = read_text(vocabulary).rstrip("\n").split("\n")[: config["vocab_size"]]
    with atomic_write(folder / VOCABULARY) as file:
        file.write("\n".join(words) + "\n")
    with atomic_write(folder / "tokenizer_config.json") as file:
        settings = {"do_lower_case": config["do_lower_case"], "model_max_length": config["max_position_embeddings"]}
        json.dump({"tokenizer_class": "BertTokenizer", **settings}, file, indent=2)
