"""The config keys. They are Graphcore's wherever it has one; a default of None is filled in by `settings.resolve`."""

import os
from typing import Any, List

from pipestages.base.values import boolean, choice, either, integer, list_of, number, positive, text
from pipestages.optim.rates import RESNET_SCHEDULES
from pipestages.run import PLANNER_KEYS, Key, Role, values
from resnet.data.catalogue import DATASETS

_FRACTION = number(0, 1)


def _image_paths(value: Any) -> List[str]:
    """As in any list, commas separate; but not those in the name of a file that exists."""
    is_one = isinstance(value, str) and os.path.exists(values.path(value))
    return list_of(values.path)([value] if is_one else value)


def _unsupported_averaging(value: Any) -> None:
    raise ValueError("averaging the weights of checkpoints is not supported; remove the key")


_NETWORK = (
    Key("model_size", integer(1)),
    Key("model_family", choice("cifar", "imagenet")),
    Key("variant", choice("graphcore", "torchvision"), "graphcore"),
    Key("batch_norm", boolean),
    Key("BN_decay", _FRACTION, 0.97),
    Key("BN_span", integer(1), 1),
    Key("group_norm", boolean),
    Key("groups", integer(1)),
    Key("group_layout", choice("interleaved", "contiguous"), "interleaved"),
    Key("precision", choice("16.16", "16.32", "32.32")),
)

_DATA = (
    Key("dataset", choice(*DATASETS)),
    Key("data_dir", values.path, role=Role.FREE),
    Key("generated_data", boolean, False, aliases=("synthetic_data",)),
    Key("predict_file", _image_paths, role=Role.FREE, aliases=("images",)),
    Key("num_classes", integer(2, 10**6)),
    Key("class_names", list_of(text)),
    Key("image_size", integer(4, 4096)),
    Key("image_channels", integer(1, 3)),
    Key("flip", boolean),
    Key("crop_padding", integer(0, 4096)),
    Key("normalise_input", boolean, False, aliases=("normalize_input",)),
    Key("mixup_alpha", number(0), 0.0),
    Key("cutmix_lambda", _FRACTION, 1.0),
    Key("pipeline_num_parallel", integer(1, 1024), role=Role.FREE),
)

_LAYOUT = (
    Key("micro_batch_size", integer(1)),
    *PLANNER_KEYS,  # Two of them are replaced below, since cuts may also be named.
    Key("pipeline", boolean, True, Role.FREE),
    Key("pipeline_splits", list_of(text), (), Role.FREE),
    Key("shards", integer(1), role=Role.FREE),
    Key("device_mapping", list_of(integer(0)), role=Role.FREE),
)

_OPTIMISER = (
    Key("optimiser", choice("SGD", "momentum", "RMSprop", "LARS"), "SGD", aliases=("optimizer",)),
    Key("momentum", _FRACTION, 0.9),
    Key("rmsprop_decay", _FRACTION, 0.9),
    Key("rmsprop_epsilon", positive, 1e-3),
    Key("lars_eeta", positive, 1e-3),
    Key("lars_epsilon", number(0), 0.0),
    Key("lars_weight_decay", number(0), 0.0),
    Key("weight_decay", number(0)),
    Key("wd_exclude", list_of(text)),
    Key("loss_scaling", either(positive, choice("dynamic")), 128.0),
    Key("label_smoothing", _FRACTION, 0.0),
    Key("smooth_over", choice("others", "all"), "others"),
    Key("weight_avg_exp", _unsupported_averaging),
)

_SCHEDULE = (
    Key("epochs", positive, role=Role.FREE),
    Key("lr_schedule", choice(*RESNET_SCHEDULES), RESNET_SCHEDULES[0]),
    Key("abs_learning_rate", positive),
    Key("base_learning_rate_exponent", number(-64, 64)),
    Key("warmup_epochs", number(0), 5.0),
    Key("learning_rate_schedule", list_of(_FRACTION)),
    Key("learning_rate_decay", positive),
    Key("abs_end_learning_rate", number(0)),
    Key("poly_lr_decay_power", positive),
    Key("lr_drops", integer(1)),
    Key("lr_decay_rate", positive),
)

_REPORTS = (
    Key("logs_per_epoch", positive, role=Role.FREE),
    Key("ckpts_per_epoch", number(0), role=Role.FREE),
    Key("epochs_per_ckpt", number(0), role=Role.FREE),
)

_IPU_SWITCHES = """
    disable_variable_offloading eight_bit_io enable_conv_dithering enable_half_partials force_unstable_norm
    fused_preprocessing gather_conv_output identical_replica_seeding mlperf_logging only_use_slic_vmac_16 rts
    stable_norm standard_imagenet
"""
_IPU_COUNTS = """
    ckpt_epochs_offset gcl_max_broadcast_size max_cross_replica_buffer_size max_reduce_many_buffer_size
    min_remote_tensor_size num_io_tiles prefetch_depth
"""
_WITHOUT_EFFECT = (
    *(Key(name, boolean, role=Role.IPU) for name in _IPU_SWITCHES.split()),
    *(Key(name, integer(0), role=Role.IPU) for name in _IPU_COUNTS.split()),
    Key("available_memory_proportion", list_of(_FRACTION), role=Role.IPU),
    Key("internal_exchange_optimisation_target", choice("cycles", "memory", "balanced"), role=Role.IPU),
    Key("executable_cache_path", values.path, role=Role.IPU),
)

KEYS = (*_NETWORK, *_DATA, *_LAYOUT, *_OPTIMISER, *_SCHEDULE, *_REPORTS, *_WITHOUT_EFFECT)
