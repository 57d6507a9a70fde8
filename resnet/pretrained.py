"""A Hugging Face ResNet, such as microsoft/resnet-50: the settings that its files describe, and its weights."""

import re
from typing import Any, Dict, List, Mapping, Optional

import numpy as np

from pipestages.base.notices import report_once
from pipestages.base.text import shorten
from pipestages.errors import UserError
from pipestages.run import Config
from pipestages.run.model import Shapes
from pipestages.run.storage import hub
from resnet.architecture import DEPTHS, EXPANSION
from resnet.data.catalogue import DATASETS
from resnet.data.image_processor import processor_settings
from resnet.keys import KEYS

_PREPROCESSING = ("image_size", "normalise_input", "image_mean", "image_std", "crop_pct", "resample")
_CLASSIFIER = "classifier.1."
_NORM_PARTS = {"weight": "gamma", "bias": "beta", "running_mean": "moving_mean", "running_var": "moving_variance"}
_STEM = re.compile(r"embedder\.embedder\.(convolution|normalization)\.(\w+)")
_UNIT = re.compile(
    r"encoder\.stages\.(\d+)\.layers\.(\d+)\.(?:shortcut|layer\.(\d))\.(convolution|normalization)\.(\w+)"
)


def described(config: Config) -> Config:
    """The config with the network and the preprocessing of `init_checkpoint`, for the keys that it leaves out."""
    if not _is_imported(config):
        return config
    config = config.replace(hub_commits=hub.commits(config, "init_checkpoint"))
    source = hub.pinned(config, "init_checkpoint")
    theirs = hub.read_config(source)
    settings = {**_network(source, theirs), "normalise_input": True, **processor_settings(source)}
    if "normalise_input" in config.given and not config["normalise_input"]:
        report_once(f"normalise_input is false, so images do not get the colours that {source} was trained with.")
        settings.update(image_mean=None, image_std=None)
    if config["group_norm"]:  # Refused with the other differences, when the weights are read.
        del settings["batch_norm"]
    if _has_no_classes(config):
        settings["num_classes"] = len(theirs.get("id2label") or ()) or None
    try:
        parsed = Config.parse(KEYS, settings)
    except UserError as error:
        raise UserError(f"In the description of {source}, {error}") from None
    return config.replace(**{name: parsed[name] for name in settings if name not in config.given})


def kept_settings(config: Config, saved: Mapping[str, Any]) -> Dict[str, Any]:
    """A saved run keeps its commit and its preprocessing, whatever the model's files say by now."""
    if not _is_imported(config):
        return {}
    names = [*_PREPROCESSING, *["num_classes"] * _has_no_classes(config)]
    kept = {name: saved.get(name) for name in names if name not in config.given}
    return {**kept, **hub.kept_commits(config, saved)}


def import_weights(config: Config, shapes: Shapes) -> Dict[str, np.ndarray]:
    """The model's tensors under our names. A classifier for another number of classes keeps its own, so is dropped."""
    source = hub.pinned(config, "init_checkpoint")
    theirs = hub.read_config(source)
    wrong = [
        f"{name}={str(value).lower()}" for name, value in _network(source, theirs).items() if config[name] != value
    ]
    if wrong:
        raise UserError(f"The weights of {source} are for another network than the config's. Set {', '.join(wrong)}.")
    weights = {}
    for name, tensor in hub.read_weights(source).items():
        if name.startswith(_CLASSIFIER) and len(tensor) == config["num_classes"]:
            hub.require_values(source, theirs, {"problem_type": "single_label_classification"})
            weights[f"all/fc1/{name[len(_CLASSIFIER) :]}"] = tensor[_class_order(theirs, config)].T
        elif not name.endswith("num_batches_tracked"):
            weights[_our_name(name) or name] = tensor.transpose(2, 3, 1, 0) if tensor.ndim == 4 else tensor
    ends = tuple(f"/{part}" for part in ("weight", *_NORM_PARTS.values()))
    absent = [name for name in shapes if name.startswith("all/stage") and name.endswith(ends) and name not in weights]
    if absent:
        raise UserError(f"{source} lacks {shorten(absent, 4)}, which would stay random among trained weights.")
    return weights


def class_names(config: Config) -> Optional[List[str]]:
    """The imported model's names for its classes, if it has as many as the config."""
    if not _is_imported(config):
        return None
    return hub.label_names(hub.read_config(hub.pinned(config, "init_checkpoint")), config["num_classes"])


def _is_imported(config: Config) -> bool:
    return bool(config["init_checkpoint"]) and hub.is_model(config["init_checkpoint"])


def _has_no_classes(config: Config) -> bool:
    """Whether neither data nor names say what the classes are, as when a model only labels images."""
    return config["dataset"] == "imagenet" and not (config["data_dir"] or config["class_names"])


def _class_order(theirs: Mapping[str, Any], config: Config) -> List[int]:
    """For each of our classes, its place among the model's logits. Classes with other names stay where they are."""
    names = hub.label_names(theirs, config["num_classes"]) or ()
    places = {name.lower(): place for place, name in enumerate(names)}
    ours = [name.lower() for name in config["class_names"] or DATASETS[config["dataset"]].names]
    is_same = len(places) == config["num_classes"] and sorted(places) == sorted(ours)
    return [places[name] for name in ours] if is_same else list(range(config["num_classes"]))


def _network(source: str, theirs: Mapping[str, Any]) -> Dict[str, Any]:
    if theirs.get("model_type") != "resnet":
        raise UserError(f"{source} has the model_type {theirs.get('model_type')!r}; only 'resnet' can be imported.")
    bottleneck = theirs.get("layer_type", "bottleneck") == "bottleneck"
    fixed = {
        "num_channels": 3,
        "layer_type": "bottleneck" if bottleneck else "basic",
        "embedding_size": 64,
        "hidden_sizes": [64 * 2**level * (EXPANSION if bottleneck else 1) for level in range(4)],
        "hidden_act": "relu",
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
    }
    hub.require_values(f"{hub.CONFIG} of {source}", theirs, fixed)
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
