"""What `init_checkpoint` says about itself: its architecture, vocabulary and labels."""

import dataclasses
from typing import Any, Dict, List, Mapping

from bert.config import BertConfig
from bert.data.tokenizer_files import VOCABULARY, has_tokenizer, stated_lower_case
from bert.keys import KEYS
from pipestages.base.filesystem.paths import as_path
from pipestages.base.notices import report_once
from pipestages.errors import UserError
from pipestages.run import Config
from pipestages.run.storage import hub

# The keys that a published config and `BertConfig` share. Their defaults are the same too.
SHARED_KEYS = (
    "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "type_vocab_size",
    "max_position_embeddings", "initializer_range", "hidden_dropout_prob", "attention_probs_dropout_prob",
    "layer_norm_eps",
)  # fmt: skip
DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "glue_dropout_prob")
_GOOGLE_CONFIG = "bert_config.json"

# A config that gives one of these another value would compute something else with the same weights. Sizes are here
# too, so that the message names the key and not a tensor.
_BINDING = (
    "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "type_vocab_size", "groupbert",
    "hidden_act", "gelu_approximate", "layer_norm_eps", "do_lower_case",
)  # fmt: skip
_ARCHITECTURE = [field.name for field in dataclasses.fields(BertConfig) if field.name not in DROPOUTS]
# A published model that does not state these has the defaults of `BertConfig`, whatever the run's conventions are.
_IMPLIED = ("layer_norm_eps", "attention_mask_value", "use_qkv_bias", "groupbert", "feed_forward_act")
_FIXED = {
    "model_type": "bert",
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "add_cross_attention": False,
    "pruned_heads": None,
}
_TANH_FORMS = ("new", "fast", "accurate", "pytorch_tanh", "python_tanh")
_ACTIVATIONS: Dict[str, Dict[str, Any]] = {
    **{name: {"hidden_act": "gelu", "gelu_approximate": False} for name in ("gelu", "gelu_python")},
    **{f"gelu_{form}": {"hidden_act": "gelu", "gelu_approximate": True} for form in _TANH_FORMS},
    "silu": {"hidden_act": "swish"},
}


def checkpoint_settings(config: Config) -> Dict[str, Any]:
    """The settings that `init_checkpoint` was made with. Refuses a config that contradicts them."""
    described = describe(config)
    conflicts = [
        f"{name} is {config[name]}, but the checkpoint was made with {described[name]}"
        for name in _BINDING
        if name in config.given and described.get(name, config[name]) != config[name]
    ]
    refuse_mismatches(config, conflicts)
    return described


def describe(config: Config) -> Dict[str, Any]:
    """Settings from a Hugging Face config, one of our runs, or Google's bert_config.json; empty if there is none."""
    source = config["init_checkpoint"]
    if not source:
        return {}
    if hub.is_model(source):
        described = _hugging_face_settings(config.replace(hub_commits=hub.commits(config, "init_checkpoint")))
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


def _hugging_face_settings(config: Config) -> Dict[str, Any]:
    source = hub.pinned(config, "init_checkpoint")
    theirs = hub.read_config(source)
    hub.require_values(f"{hub.CONFIG} of {source}", theirs, _FIXED)
    activation = str(theirs.get("hidden_act") or "gelu").strip().lower()
    settings = {name: getattr(BertConfig, name) for name in (*SHARED_KEYS, *_IMPLIED)}
    settings.update(_stated(theirs, SHARED_KEYS), hidden_act=activation, hub_commits=config["hub_commits"])
    settings.update(_ACTIVATIONS.get(activation, {}))
    before_head = theirs.get("classifier_dropout")
    settings["glue_dropout_prob"] = settings["hidden_dropout_prob"] if before_head is None else before_head
    if has_tokenizer(source):
        settings["vocab_file"] = config["init_checkpoint"]
    lower_case = stated_lower_case(source)
    return settings if lower_case is None else {**settings, "do_lower_case": lower_case}


def _google_settings(source: str) -> Dict[str, Any]:
    folder = as_path(source) if as_path(source).is_dir() else as_path(source).parent
    if not (folder / _GOOGLE_CONFIG).is_file():
        return {}
    stated = _stated(hub.read_object(folder / _GOOGLE_CONFIG), [*_ARCHITECTURE, *DROPOUTS])
    vocabulary = {"vocab_file": str(folder / VOCABULARY)} if (folder / VOCABULARY).is_file() else {}
    return {**{name: getattr(BertConfig, name) for name in _IMPLIED}, **stated, "gelu_approximate": True, **vocabulary}


def _run_settings(source: str) -> Dict[str, Any]:
    from pipestages.run.storage.reading import saved_config  # It loads TensorFlow.

    saved = saved_config(source) or {}
    if "num_attention_heads" not in saved:
        return {}
    architecture = {name: saved[name] for name in _ARCHITECTURE if name in saved}
    return {**architecture, **_stated(saved, ["vocab_file", "do_lower_case", "hub_commits"])}


def _stated(config: Mapping[str, Any], names: Any) -> Dict[str, Any]:
    return {name: config[name] for name in names if config.get(name) is not None}
