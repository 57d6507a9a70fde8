"""From what a config says to what a run uses.

A key that the user leaves out comes from the description of `init_checkpoint`, else from the conventions, else from
its default.
"""

from typing import Any, Optional

from bert import layout
from bert.config import BertConfig, from_config
from bert.cuts import stages_and_devices
from bert.data import Shape, glue_task
from bert.keys import GLUE, PRETRAINING, SQUAD, UNUSED
from bert.weights.description import checkpoint_settings
from pipestages.base.notices import report_once
from pipestages.config.keys import is_auto
from pipestages.errors import UserError
from pipestages.run import Config

_TASK_OF_HEAD = {"nsp": PRETRAINING, "loc": SQUAD, "glu": GLUE, "glu_reg": GLUE}

# Where Graphcore's application departs from the textbook, or from our defaults.
_GRAPHCORE = {
    "layer_norm_eps": 1e-3,
    "gelu_approximate": True,
    "attention_mask_value": -1000.0,
    "feed_forward_act": "gelu",
    "use_qkv_bias": False,
    "epsilon": 1e-4,
    "weight_decay_rate": 0.0,
    "use_debiasing": False,
    "adam_first_step": 2,
    "debias_weight_decay": True,
}


def resolve(config: Config) -> Config:
    """Fills in every derived value and checks the keys against each other. Needs no data, and may be repeated."""
    config = _fill(config, conventions="standard" if "model" in config.given else "graphcore")
    graphcore = config["conventions"] == "graphcore"
    config = _fill(config, **{**(_GRAPHCORE if graphcore else {}), **checkpoint_settings(config)})
    config = _fill(config, lamb_decays_gamma=graphcore and not config["groupbert"])
    config = _with_layout(_fill(config, task=_implied_task(config)))
    config = _fill(config, max_grad_norm=_implied_clipping(config), recomputation_mode=_implied_recomputation(config))
    if config["global_batch_size"] is not None:
        config = config.replace(gradient_accumulation_count=_accumulation_count(config))
    config = _fill(config, stochastic_rounding=config["precision"] == "16")  # An IPU's float16 weights need it.
    _check_sizes(config)
    unused = [key.name for key in UNUSED if key.name in config.given]
    if unused:
        report_once(f"These keys steer Graphcore's scripts and have no effect here: {', '.join(unused)}.")
    return config


def label_count(config: Config) -> int:
    """How many logits the GLUE head has. One means regression."""
    if config["task_name"] is not None:
        return glue_task(config["task_name"]).num_labels
    return 1 if _last_token(config) == "glu_reg" else 2


def _fill(config: Config, **implied: Any) -> Config:
    return config.replace(**{name: value for name, value in implied.items() if name not in config.given})


def _last_token(config: Config) -> Optional[str]:
    tokens = layout.tokens_of(config["pipeline_stages"] or [])
    return tokens[-1] if tokens else None


def _implied_task(config: Config) -> str:
    return _TASK_OF_HEAD.get(_last_token(config) or "", GLUE if config["task_name"] else PRETRAINING)


def _with_layout(config: Config) -> Config:
    heads = {PRETRAINING: "nsp", SQUAD: "loc"}
    head = heads.get(config["task"]) or ("glu_reg" if label_count(config) == 1 else "glu")
    stages, devices = stages_and_devices(config, head)
    shards = config["shards"] if is_auto(config) else len(set(devices))
    return config.replace(pipeline_stages=stages, device_mapping=devices, shards=shards)


def _implied_clipping(config: Config) -> float:
    if config["optimizer"] == "lamb" and config["use_nvlamb"]:
        return 1.0
    if config["optimizer"] in ("adamw", "mpadamw") or (config["optimizer"] == "lamb" and config["use_mpclip"]):
        return float(config["replicas"]) if config["conventions"] == "graphcore" else 1.0
    return 0.0


def _implied_recomputation(config: Config) -> str:
    # On an IPU only this mode heeds the checkpoint after each encoder layer, and only some schedules allow it.
    checkpointed = config["enable_recomputation"] and config["pipeline_schedule"] in ("Grouped", "Sequential")
    return "RecomputeAndBackpropagateInterleaved" if checkpointed else "Auto"


def _accumulation_count(config: Config) -> int:
    total, per_round = config["global_batch_size"], config["micro_batch_size"] * config["replicas"]
    if config["conventions"] == "graphcore":
        unit = 2 * len(config["pipeline_stages"])
        count = (total // (per_round * unit) + 1) * unit
    elif total % per_round:
        raise UserError(f"global_batch_size ({total}) must be a multiple of micro_batch_size x replicas ({per_round}).")
    else:
        count = total // per_round
    if "gradient_accumulation_count" in config.given and config["gradient_accumulation_count"] != count:
        raise UserError(
            f"global_batch_size {total} asks for a gradient_accumulation_count of {count}, but that is set to "
            f"{config['gradient_accumulation_count']}. Remove one of the two keys."
        )
    if count * per_round != total:
        report_once(f"global_batch_size {total} becomes {count * per_round}, by Graphcore's rounding rule.")
    return count


def _check_sizes(config: Config) -> None:
    BertConfig.from_settings(config)
    shape = from_config(Shape, config)
    if config["task"] == PRETRAINING:
        shape.check_pretraining()
    if config["static_mask"] and config["groupbert"]:
        raise UserError(
            "static_mask reorders the tokens, and GroupBERT's convolutions need them in order. Turn it off."
        )
    if config["static_mask"] and config["task"] != PRETRAINING:
        raise UserError(f"static_mask is a layout of pre-training records; the task is {config['task']}. Turn it off.")
