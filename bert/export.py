"""Writes a BERT model in the Hugging Face layout."""

from pathlib import Path
from typing import Any, Dict, Mapping, Sequence

import numpy as np

from bert.data.tokenizer_files import write_tokenizer
from bert.keys import GLUE, PRETRAINING, SQUAD
from bert.vocabulary import tokenizer_spec
from bert.weights import names
from bert.weights.description import SHARED_KEYS
from bert.weights.names import Tensors
from pipestages.base.notices import report_once
from pipestages.errors import UserError
from pipestages.run import Config
from pipestages.run.storage import hub

_CLASSES = {PRETRAINING: "BertForPreTraining", SQUAD: "BertForQuestionAnswering", GLUE: "BertForSequenceClassification"}


def export_model(config: Config, weights: Mapping[str, np.ndarray], folder: Path, labels: Sequence[str]) -> None:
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
    description: Dict[str, Any] = {
        **{name: config[name] for name in SHARED_KEYS},
        **_export_tokenizer(config, folder),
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


def _export_tokenizer(config: Config, folder: Path) -> Dict[str, Any]:
    """Writes the tokenizer, if the run has one, and returns what config.json says of it."""
    if config["vocab_file"] is None:
        return {}
    try:
        spec = tokenizer_spec(config).cut(config["vocab_size"])
    except UserError as error:  # A run on records has never needed it.
        report_once(f"The export has no tokenizer. {error}")
        return {}
    write_tokenizer(spec, folder, config["max_position_embeddings"])
    return {"pad_token_id": spec.ids().get(spec.special.get("pad_token", ""))}
