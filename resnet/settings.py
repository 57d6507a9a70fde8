"""Completes a config: the defaults that depend on other keys, and the checks across keys."""

import contextlib
from typing import Any, Dict, List, Mapping, Optional

from pipestages.base.documents import normal_spelling
from pipestages.base.notices import report_once
from pipestages.config.checked import pipeline_settings
from pipestages.config.keys import is_auto
from pipestages.errors import UserError
from pipestages.run import Config
from pipestages.schedule import PipelineSchedule
from resnet.architecture import Architecture
from resnet.data import folders
from resnet.data.catalogue import DATASETS, data_dir
from resnet.keys import KEYS, NETWORK_KEYS

_BY_FAMILY: Dict[str, Dict[str, Any]] = {
    "model_size": {"cifar": 20, "imagenet": 18},
    "micro_batch_size": {"cifar": 32, "imagenet": 4},
    "epochs": {"cifar": 160, "imagenet": 100},
    "groups": {"cifar": 16, "imagenet": 32},
    "weight_decay": {"cifar": 1e-6, "imagenet": 1e-4},
    "lars_weight_decay": {"cifar": 1e-6, "imagenet": 1e-4},
    "wd_exclude": {"cifar": [], "imagenet": ["beta", "gamma"]},
    "learning_rate_schedule": {"cifar": [0.5, 0.75], "imagenet": [0.3, 0.6, 0.8, 0.9]},
    "base_learning_rate_exponent": {"cifar": -6},
    "image_size": {"imagenet": 224},
    "image_channels": {"imagenet": 3},
}


def resolve(config: Config) -> Config:
    """The config with every default filled in. It reads no data, beyond the class names of `dataset: folder`."""
    if config["dataset"] is None:
        raise UserError(f"The config names no dataset. Set dataset to one of {', '.join(DATASETS)}.")
    config = _with_lars_decay(_fill(config, _defaults(config)))
    config = config.replace(**_norm(config), **_classes(config), **_layout(config))
    config = config.replace(bottleneck_shortcut=_bottleneck_shortcut(config))
    _check(config)
    _report_unused(config)
    return config


def training_config(opts: Mapping[str, Any]) -> Config:
    """The config for training any classifier by a script's `opts`. The network's keys are the model's to read."""
    if isinstance(opts, Config):
        return opts
    settings, network = pipeline_settings(KEYS, opts), {normal_spelling(key.name) for key in NETWORK_KEYS}
    config = Config.parse(KEYS, {name: raw for name, raw in settings.items() if normal_spelling(name) not in network})
    with contextlib.suppress(UserError):  # A script's own model may have a data set of its own, and so no family.
        named = {name: raw for name, raw in settings.items() if normal_spelling(name) in ("dataset", "model_family")}
        config = _fill(config, family_defaults(_family(Config.parse(KEYS, named)), config["optimiser"]))
    config = _with_lars_decay(config)
    _report_unused(config)
    # A script sees the divided rate, so a loss scale that it did not ask for must cancel on the gradients.
    return config if "loss_scaling" in config.given else _fill(config, {"lr_scale": 1.0})


def stage_devices(config: Config, stages: int) -> List[int]:
    """A device for each stage."""
    shards = config["shards"]
    devices = config["device_mapping"] or _implied_devices(stages, shards, config["pipeline_schedule"])
    if len(devices) != stages:
        raise UserError(f"The model has {stages} stages, but device_mapping lists {len(devices)}.")
    if shards not in (None, len(set(devices))):
        raise UserError(f"shards is {shards}, but device_mapping uses {len(set(devices))} devices.")
    return devices


def architecture(config: Mapping[str, Any]) -> Architecture:
    pads = config["bottleneck_shortcut"] == "padding"
    return Architecture(config["model_family"], config["model_size"], config["num_classes"], config["variant"], pads)


def family_defaults(family: str, optimiser: str) -> Dict[str, Any]:
    """The defaults that follow from the family. The decay is LARS's own or else the L2 term, and the other is 0."""
    defaults = {name: by_family[family] for name, by_family in _BY_FAMILY.items() if family in by_family}
    return {**defaults, "weight_decay" if optimiser == "LARS" else "lars_weight_decay": 0.0}


def _fill(config: Config, defaults: Mapping[str, Any]) -> Config:
    return config.replace(**{name: value for name, value in defaults.items() if config[name] is None})


def _family(config: Config) -> str:
    return config["model_family"] or (DATASETS[config["dataset"]].family if config["dataset"] else "")


def _defaults(config: Config) -> Dict[str, Any]:
    facts, family = DATASETS[config["dataset"]], _family(config)
    return {
        "model_family": family,
        "image_size": facts.image_size or 32,
        "image_channels": facts.channels,
        "flip": facts.flip,
        "crop_padding": facts.crop_padding,
        "base_learning_rate_exponent": -8 if config["optimiser"] == "SGD" else -11,
        **family_defaults(family, config["optimiser"]),
    }


def _with_lars_decay(config: Config) -> Config:
    if config["optimiser"] != "LARS" or config["lars_weight_decay"]:
        return config
    return config.replace(lars_weight_decay=config["weight_decay"] or 0.0)


def _bottleneck_shortcut(config: Config) -> Optional[str]:
    """None for a network that has no such choice."""
    return (config["bottleneck_shortcut"] or "projection") if architecture(config).has_cifar_bottlenecks else None


def _norm(config: Config) -> Dict[str, bool]:
    batch, group = config["batch_norm"], config["group_norm"]
    if batch is not None and batch == group:
        raise UserError(f"batch_norm and group_norm are both {str(batch).lower()}. Exactly one must be true.")
    if batch is None:
        batch = config["model_family"] == "cifar" if group is None else not group
    return {"batch_norm": batch, "group_norm": not batch}


def _classes(config: Config) -> Dict[str, Any]:
    names, count = config["class_names"], config["num_classes"]
    if config["dataset"] == "folder" and not names and (count is None or config["data_dir"]):
        names = folders.class_names(data_dir(config))
    if not names:
        return {"num_classes": count or DATASETS[config["dataset"]].classes}
    if len(set(names)) != len(names) or len(names) < 2:
        raise UserError("class_names must hold two or more names that all differ.")
    if count not in (None, len(names)):
        raise UserError(f"num_classes is {count}, but {len(names)} classes have names. Leave num_classes out.")
    return {"class_names": names, "num_classes": len(names)}


def _layout(config: Config) -> Dict[str, Any]:
    if not config["pipeline"]:
        return {"pipeline_splits": [], "shards": 1, "device_mapping": [0]}
    if is_auto(config):
        return {"shards": config["shards"] or 2}
    splits = list(config["pipeline_splits"])
    devices = stage_devices(config, len(splits) + 1)
    return {"pipeline_splits": splits, "shards": len(set(devices)), "device_mapping": devices}


def _implied_devices(stages: int, shards: Optional[int], schedule: str) -> List[int]:
    """With fewer shards than stages, the schedule may imply which stages share a device."""
    if shards is None or shards == stages:
        return list(range(stages))
    if (shards == 1 and schedule == "Sequential") or (shards < stages and schedule == "Looped"):
        return [stage % shards for stage in range(stages)]
    two_rounds = [*range(shards), *PipelineSchedule.parse(schedule).second_round(range(shards))]
    if stages == len(two_rounds):
        return two_rounds
    raise UserError(
        f"shards is {shards}, which needs {shards - 1} pipeline_splits, but there are {stages - 1}. Change either. "
        "To put several stages on one device, set device_mapping, or a pipeline_schedule that implies one: Sequential "
        "with shards=1, Looped, or ZeroBubbleV with two stages for each shard."
    )


def _check(config: Config) -> None:
    shape = architecture(config)
    if config["group_norm"] and shape.stem_width % config["groups"]:
        raise UserError(f"groups is {config['groups']}, which does not divide the stem's {shape.stem_width} channels.")
    if config["batch_norm"] and config["replicas"] % config["BN_span"]:
        raise UserError(f"BN_span is {config['BN_span']}, which does not divide replicas, {config['replicas']}.")
    if config["image_channels"] not in ((1, 3) if shape.family == "cifar" else (3,)):
        raise UserError(f"image_channels is {config['image_channels']}; it must be 3, or 1 in the cifar family.")
    if config["micro_batch_size"] == 1 and (config["mixup_alpha"] > 0 or config["cutmix_lambda"] < 1):
        raise UserError("mixup and cutmix mix the images of a micro-batch, so micro_batch_size must be at least 2.")


def _report_unused(config: Config) -> None:
    """Names the keys that were set but that another setting leaves without effect."""
    cifar, optimiser, schedule = config["model_family"] == "cifar", config["optimiser"], config["lr_schedule"]
    rules = [
        ("groups group_layout", "batch_norm", config["batch_norm"]),
        ("bottleneck_shortcut", "model_size", config["bottleneck_shortcut"] is None),
        ("BN_decay", "group_norm", config["group_norm"]),
        ("BN_span", "group_norm", config["group_norm"] and config["BN_span"] > 1),
        ("normalise_input image_mean image_std crop_pct resample", "model_family", cifar),
        ("crop_padding", "model_family", not cifar),
        ("mixup_alpha cutmix_lambda", "generated_data", config["generated_data"]),
        ("data_dir", "dataset", config["dataset"] == "digits"),
        ("momentum", "optimiser", optimiser == "SGD"),
        ("rmsprop_decay rmsprop_epsilon", "optimiser", optimiser != "RMSprop"),
        ("lars_eeta lars_epsilon lars_weight_decay", "optimiser", optimiser != "LARS"),
        ("base_learning_rate_exponent", "abs_learning_rate", config["abs_learning_rate"] is not None),
        ("learning_rate_schedule learning_rate_decay", "lr_schedule", schedule != "stepped"),
        ("abs_end_learning_rate poly_lr_decay_power", "lr_schedule", schedule != "polynomial_decay_lr"),
        ("lr_drops lr_decay_rate", "lr_schedule", schedule != "exponential"),
    ]
    for names, cause, applies in rules:
        unused = [name for name in names.split() if applies and name in config.given]
        if unused:
            report_once(f"No effect while {cause} is {config[cause]}: {', '.join(unused)}.")
