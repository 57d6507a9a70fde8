"""What `init_checkpoint` says about itself: its architecture, vocabulary and labels."""

import dataclasses
from pathlib import Path
from typing import Any, Dict, List, Mapping

from bert.config import BertConfig
from bert.keys import KEYS
from pipestages.base.notices import report_once
from pipestages.errors import UserError
from pipestages.run import Config
from pipestages.run.storage import hub

VOCABULARY = "vocab.txt"
_GOOGLE_CONFIG = "bert_config.json"

# A config that gives one of these another value would compute something else with the same weights. Sizes are here
# too, so that the message names the key and not a tensor.
_BINDING = (
    "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "type_vocab_size", "groupbert",
    "hidden_act", "gelu_approximate", "layer_norm_eps", "do_lower_case",
)  # fmt: skip
_ARCHITECTURE = [field.name for field in dataclasses.fields(BertConfig) if "dropout" not in field.name]
# A published model that does not state these has the defaults of `BertConfig`, whatever the run's conventions are.
_IMPLIED = ("layer_norm_eps", "attention_mask_value", "use_qkv_bias", "groupbert", "feed_forward_act")
_ACTIVATIONS: Dict[str, Dict[str, Any]] = {
    "gelu": {"gelu_approximate": False},
    **{f"gelu_{form}": {"hidden_act": "gelu", "gelu_approximate": True} for form in ("new", "fast", "pytorch_tanh")},
    "silu": {"hidden_act": "swish"},
}


def checkpoint_settings(config: Config) -> Dict[str, Any]:
    """The settings that `init_checkpoint` was made with. Refuses a config that contradicts them."""
    source = config["init_checkpoint"]
    described = describe(source) if source else {}
    conflicts = [
        f"{name} is {config[name]}, but the checkpoint was made with {described[name]}"
        for name in _BINDING
        if name in config.given and described.get(name, config[name]) != config[name]
    ]
    refuse_mismatches(config, conflicts)
    return described


def describe(source: str) -> Dict[str, Any]:
    """Settings from a Hugging Face config, one of our runs, or Google's bert_config.json; empty if there is none."""
    if hub.is_model(source):
        described = _hugging_face_settings(source)
    else:
        described = _run_settings(source) or _google_settings(source)
    try:
        parsed = Config.parse(KEYS, described)
    except UserError as error:
        raise UserError(f"In the description of {source}, {error}") from None
    return {name: parsed[name] for name in described}


def refuse_mismatches(config: Config, mismatches: List[str]) -> None:
    if not mismatches:
        return
    text = f"init_checkpoint {config['init_checkpoint']} does not fit this config: {'; '.join(mismatches)}."
    if not config["allow_checkpoint_mismatch"]:
        raise UserError(f"{text} Change the config, or set allow_checkpoint_mismatch to accept different results.")
    report_once(text)


def label_names(source: str) -> List[str]:
    """The names of a Hugging Face classifier's labels, in the order of its logits."""
    names = hub.read_config(source).get("id2label") if hub.is_model(source) else None
    return [str(names.get(str(label))).lower() for label in range(len(names))] if isinstance(names, dict) else []


def _hugging_face_settings(source: str) -> Dict[str, Any]:
    config = hub.read_config(source)
    for name, supported in (("model_type", "bert"), ("position_embedding_type", "absolute"), ("is_decoder", False)):
        if config.get(name, supported) != supported:
            raise UserError(f"{source} has the {name} {config[name]!r}; only {supported!r} can be loaded.")
    activation = str(config.get("hidden_act") or "gelu").strip().lower()
    settings = {**_published(config), "hidden_act": activation, **_ACTIVATIONS.get(activation, {})}
    if hub.find_file(source, VOCABULARY) is not None:
        settings["vocab_file"] = source
    tokenizer = hub.read_json(source, "tokenizer_config.json") or {}
    if tokenizer.get("do_lower_case") is not None:
        settings["do_lower_case"] = tokenizer["do_lower_case"]
    return settings


def _google_settings(source: str) -> Dict[str, Any]:
    folder = Path(source) if Path(source).is_dir() else Path(source).parent
    config = hub.read_json(str(folder), _GOOGLE_CONFIG) if folder.is_dir() else None
    if config is None:
        return {}
    vocabulary = {"vocab_file": str(folder / VOCABULARY)} if (folder / VOCABULARY).is_file() else {}
    return {**_published(config), "gelu_approximate": True, **vocabulary}


def _run_settings(source: str) -> Dict[str, Any]:
    from pipestages.run.storage.reading import saved_config  # It loads TensorFlow.

    saved = saved_config(source) or {}
    if "num_attention_heads" not in saved:
        return {}
    return {name: saved[name] for name in (*_ARCHITECTURE, "vocab_file", "do_lower_case") if name in saved}


def _published(config: Mapping[str, Any]) -> Dict[str, Any]:
    stated = {name: config[name] for name in _ARCHITECTURE if config.get(name) is not None}
    return {**{name: getattr(BertConfig, name) for name in _IMPLIED}, **stated}
