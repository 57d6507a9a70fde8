"""Weights from a Hugging Face ResNet, such as microsoft/resnet-50."""

import re
from typing import Any, Dict, List, Mapping, Optional

import numpy as np

from pipestages.base.notices import report_once
from pipestages.errors import UserError
from pipestages.run.storage import hub
from resnet.architecture import DEPTHS, EXPANSION

_NORM_PARTS = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_variance"}
_STEM = re.compile(r"embedder\.embedder\.(convolution|normalization)\.(\w+)")
_UNIT = re.compile(
    r"encoder\.stages\.(\d+)\.layers\.(\d+)\.(?:shortcut|layer\.(\d))\.(convolution|normalization)\.(\w+)"
)


def import_weights(source: str, config: Mapping[str, Any]) -> Dict[str, np.ndarray]:
    """The model's tensors under our names. A classifier for another number of classes keeps its own, so is dropped."""
    needed = _settings_for(source)
    wrong = [f"{name}={str(value).lower()}" for name, value in needed.items() if config[name] != value]
    if wrong:
        raise UserError(f"The weights of {source} are for another network than the config's. Set {', '.join(wrong)}.")
    if not config["normalise_input"]:
        report_once(f"normalise_input is false, but Hugging Face ResNets such as {source} are trained with it.")
    weights = {}
    for name, tensor in hub.read_weights(source).items():
        if name.startswith("classifier.1.") and len(tensor) == config["num_classes"]:
            weights[f"all/fc1/{name.split('.')[-1]}"] = tensor.T
        elif not name.endswith("num_batches_tracked"):
            weights[_our_name(name) or name] = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor
    return weights


def class_names(source: str, classes: int) -> Optional[List[str]]:
    """The model's names for its classes, if it has that many."""
    labels = hub.read_config(source).get("id2label")
    if not isinstance(labels, dict) or set(labels) != set(map(str, range(classes))):
        return None
    return [str(labels[str(index)]) for index in range(classes)]


def _settings_for(source: str) -> Dict[str, Any]:
    theirs = hub.read_config(source)
    if theirs.get("model_type") != "resnet":
        raise UserError(f"{source} has the model_type {theirs.get('model_type')!r}; only 'resnet' can be imported.")
    bottleneck = theirs.get("layer_type", "bottleneck") == "bottleneck"
    fixed = {
        "embedding_size": 64,
        "hidden_sizes": [64 * 2**level * (EXPANSION if bottleneck else 1) for level in range(4)],
        "hidden_act": "relu",
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
    }
    for name, value in fixed.items():
        if theirs.get(name, value) != value:
            raise UserError(f"{source} has {name}={theirs[name]}, but these ResNets have {name}={value}.")
    for size, depth in DEPTHS["imagenet"].items():
        if (depth.bottleneck, list(depth.units)) == (bottleneck, theirs.get("depths", [3, 4, 6, 3])):
            return {"model_family": "imagenet", "model_size": size, "variant": "torchvision", "batch_norm": True}
    raise UserError(f"{source} has depths={theirs.get('depths')}, which is no model_size of the imagenet family.")


def _our_name(name: str) -> Optional[str]:
    name = re.sub(r"^resnet\.", "", name)
    stem, unit = _STEM.fullmatch(name), _UNIT.fullmatch(name)
    if stem:
        owner, suffix, (kind, part) = "stage0", "0", stem.groups()
    elif unit:
        level, index, place, kind, part = unit.groups()
        owner, suffix = f"stage{int(level) + 1}/unit{int(index) + 1}", str(int(place) + 1) if place else "sc"
    else:
        return None
    if kind == "convolution":
        return f"all/{owner}/conv{'1sc' if suffix == 'sc' else suffix}/{part}"
    return f"all/{owner}/bn{suffix}/batch_norm/{_NORM_PARTS.get(part, part)}"
