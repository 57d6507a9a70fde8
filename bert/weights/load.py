"""Fits the tensors of `init_checkpoint` to the graph's variables, or refuses."""

import logging
from typing import Dict, List

import numpy as np

from bert.keys import PRETRAINING
from bert.weights import description, names
from bert.weights.heads import fit_heads
from bert.weights.names import Tensors
from pipestages.base.notices import report_once
from pipestages.run import Config
from pipestages.run.model import Shapes
from pipestages.run.storage import hub
from pipestages.run.storage.reading import read_weights

_log = logging.getLogger("pipestages.bert")

_SLOTS = ("/adam_m", "/adam_v", "/lamb_m", "/lamb_v", "/Momentum")
_COUNTERS = {"adam_step_counter": ("/adam_m", "/adam_v"), "lamb_step_counter": ("/lamb_m", "/lamb_v")}
_ENCODER = ("bert/embeddings/", "bert/encoder/")
_NEVER_PREDICTED = -100.0
_SWITCHES = {
    "/self/": "use_qkv_bias",
    "attention/output/dense/bias": "use_attention_projection_bias",
    "cls/predictions/transform/": "use_cls_layer",
    names.WORD_BIAS: "use_prediction_bias",
}


def load_weights(config: Config, shapes: Shapes) -> Tensors:
    """The checkpoint's tensors under our names. Those that the graph lacks are kept, for the caller to list."""
    source = hub.pinned(config, "init_checkpoint")
    if hub.is_model(source):
        weights = fit_heads(names.from_hugging_face(hub.read_weights(source)), hub.read_config(source), config)
        weights, state = _arranged(weights, config, shapes), {}
    else:
        tensors = dict(read_weights(source))
        _check_conventions(config, tensors)
        slots = _by_slot(tensors)
        weights = _arranged(names.from_tensorflow(slots[""]), config, shapes)
        state = _optimizer_state(tensors, slots, config, shapes)
    misshapen = [name for name in weights if name in shapes and weights[name].shape != tuple(shapes[name])]
    mismatches = [f"{name} is {weights[name].shape}, not {tuple(shapes[name])}" for name in misshapen[:3]]
    description.refuse_mismatches(config, mismatches + _lost(weights, config, shapes) + _absent(weights, shapes))
    loaded = {**weights, **state}
    return {name: tensor for name, tensor in loaded.items() if not name.startswith(tuple(misshapen))}


def _by_slot(tensors: Tensors) -> Dict[str, Tensors]:
    """The model's variables under "", and each kind of optimizer slot under its suffix."""
    slots: Dict[str, Tensors] = {"": {}}
    for name, tensor in tensors.items():
        slot = next(filter(name.endswith, _SLOTS), "")
        if tensor.ndim and name not in _COUNTERS:  # Scalars are steps and loss scales, which a new run starts afresh.
            slots.setdefault(slot, {})[name[: len(name) - len(slot)]] = tensor
    return slots


def _optimizer_state(tensors: Tensors, slots: Dict[str, Tensors], config: Config, shapes: Shapes) -> Tensors:
    """Pre-training carries the moments from one phase to the next, if their step counter came with them."""
    for counter, suffixes in _COUNTERS.items():
        if config["task"] != PRETRAINING or counter not in tensors or counter not in shapes:
            continue
        if any(moment.dtype == np.float16 for moment in slots.get("/adam_m", {}).values()):
            report_once(
                "The checkpoint's moments are mpadamw's, which hold its loss scale; the optimizer starts afresh."
            )
            return {}
        state = {counter: _updates_done(tensors[counter])}
        for suffix in suffixes:
            moments = _arranged(names.from_tensorflow(slots.get(suffix, {})), config, shapes, is_moment=True)
            state.update({name + suffix: moment for name, moment in moments.items()})
        return state
    if len(slots) > 1:
        _log.info("The checkpoint's optimizer state is dropped.")
    return {}


def _updates_done(counter: np.ndarray) -> np.ndarray:
    """Our counter is a float that starts at 0. Graphcore's is an integer of the shape [1] that starts at 1."""
    start = 1 if np.issubdtype(counter.dtype, np.integer) else 0
    return np.asarray(counter - start, np.float32).reshape(())


def _arranged(tensors: Tensors, config: Config, shapes: Shapes, is_moment: bool = False) -> Tensors:
    tensors = tensors if config["use_qkv_split"] else names.fuse_kernels(tensors)
    if names.POSITION_TABLE in tensors:
        tensors[names.POSITION_TABLE] = tensors[names.POSITION_TABLE][: config["max_position_embeddings"]]
    size = config["vocab_size"]
    for name in (names.WORD_TABLE, names.WORD_BIAS):
        if name in tensors and name in shapes and len(tensors[name]) != size:
            rows = len(tensors[name])
            report_once(f"The checkpoint has {rows} words and vocab_size is {size}: its table is "
                        f"{'cut' if rows > size else 'padded with zeros'}.")  # fmt: skip
            filler = _NEVER_PREDICTED if name == names.WORD_BIAS and not is_moment else 0.0
            resized = np.full((size, *tensors[name].shape[1:]), filler, np.float32)
            resized[:rows] = tensors[name][:size]
            tensors[name] = resized
    return tensors


def _lost(weights: Tensors, config: Config, shapes: Shapes) -> List[str]:
    """Trained tensors that this task would compute with, and that the config has no place for."""
    in_use = (*_ENCODER, "cls/predictions/") if config["task"] == PRETRAINING else _ENCODER
    extra = [name for name in weights if name.startswith(in_use) and name not in shapes]
    lost = [name for name in extra if not name.endswith("/key/bias") and weights[name].any()]
    switches = [key for part, key in _SWITCHES.items() if not config[key] and any(part in name for name in lost)]
    advice = f" (set {' and '.join(switches)} to true)" if switches else ""
    return [f"{_some(lost)} would be lost{advice}"] if lost else []


def _absent(weights: Tensors, shapes: Shapes) -> List[str]:
    """Variables that would stay random among trained ones. New heads may, and an absent bias is a zero one."""
    was_pretraining = any(name.startswith("cls/seq_relationship/") for name in weights)
    needed = (*_ENCODER, "cls/predictions/transform/") if was_pretraining else _ENCODER
    missing = [name for name in shapes if name.startswith(needed) and name not in weights]
    absent = [name for name in missing if not name.endswith(("/bias", *_SLOTS))]
    return [f"{_some(absent)} would stay random"] if absent else []


def _some(variables: List[str]) -> str:
    return min(variables) + (f" and {len(variables) - 1} more" if len(variables) > 1 else "")


def _check_conventions(config: Config, tensors: Tensors) -> None:
    """Weights alone do not say which layer norm and GELU they were trained with, but their names give a hint."""
    if {"layer_norm_eps", "conventions"} & config.given or description.describe(config):
        return
    origin = "graphcore" if names.is_graphcore(tensors) else "standard"
    if origin != config["conventions"]:
        mismatch = (
            f"its names suggest the {origin} conventions, but this run has the {config['conventions']} ones (set "
            "conventions, or layer_norm_eps and gelu_approximate, to what it was trained with)"
        )
        description.refuse_mismatches(config, [mismatch])
