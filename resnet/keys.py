"""The config keys. They are Graphcore's wherever it has one; a default of None is filled in by `settings.resolve`."""

from typing import Any, List

from pipestages.base.filesystem.paths import as_path
from pipestages.base.values import ValueType, boolean, choice, either, integer, list_of, number, path, positive, text
from pipestages.config.keys import FREE, IPU, PLANNER_KEYS, Key, for_commands, without_effect
from pipestages.optim.rates import RESNET_SCHEDULES
from pipestages.run.storage.hub import COMMITS
from resnet.data.catalogue import DATASETS
from resnet.data.pictures import FILTERS
from resnet.data.preprocess import WHOLE

_FRACTION = number(0, 1)


def _image_paths(value: Any) -> List[str]:
    """As in any list, commas separate; but not those in the name of a file that exists."""
    is_one = isinstance(value, str) and as_path(path(value)).exists()
    return list_of(path)([value] if is_one else value)


def _colours(value_type: ValueType) -> ValueType:
    def convert(value: Any) -> List[float]:
        numbers = list_of(value_type)(value)
        if len(numbers) not in (1, 3):
            raise ValueError("expected one number, or one each for red, green and blue")
        return numbers

    return convert


def _unsupported_averaging(value: Any) -> None:
    raise ValueError("averaging the weights of checkpoints is not supported; remove the key")


# `staged_model` reads these. Beside a script's own model they are that model's to read.
NETWORK_KEYS = (
    Key("dataset", choice(*DATASETS), doc="The data set, which is required; it sets the family and the images' shape."),
    Key("data_dir", path, role=FREE, doc="The folder of the data set."),
    Key("num_classes", integer(2, 10**6), doc="The number of logits; unset, that of the data set."),
    Key("class_names", list_of(text), doc="The classes' names; unset, those of the data set."),
    Key("model_size", integer(1), doc="The depth; unset, 20 in the `cifar` family and 18 in `imagenet`."),
    Key("model_family", choice("cifar", "imagenet"), doc="`cifar` or `imagenet`; unset, it follows from `dataset`."),
    Key("variant", choice("graphcore", "torchvision"), "graphcore", doc="Whose padding and projections to use."),
    Key(
        "bottleneck_shortcut",
        choice("projection", "padding"),
        doc="Where a `cifar` bottleneck unit changes the shape: `projection`, as when unset, or `padding` with zeros.",
    ),
    Key("batch_norm", boolean, doc="Use batch norm, as the `cifar` family does by default."),
    Key("BN_span", integer(1), 1, doc="Neighbouring replicas that pool their batch statistics."),
    Key("group_norm", boolean, doc="Use group norm, as the `imagenet` family does by default."),
    Key("groups", integer(1), doc="Group norm's groups; unset, 16 in the `cifar` family and 32 in `imagenet`."),
    Key("group_layout", choice("interleaved", "contiguous"), "interleaved", doc="Which channels form a group."),
    Key("precision", choice("16.16", "16.32", "32.32"), doc="`32.32` has an IPU compute in float32, not float16."),
)

_DATA = for_commands(
    Key("model", text, doc="`resnet`; in a script, the argument `model` chooses the network."),
    Key("micro_batch_size", integer(1), doc="Examples in a micro-batch; unset, 32 (`cifar`) or 4 (`imagenet`)."),
    Key("generated_data", boolean, False, aliases=("synthetic_data",), doc="Replace the data set with noise."),
    Key("predict_file", _image_paths, role=FREE, aliases=("images",), doc="Files, folders or globs to label."),
    Key("image_size", integer(4, 4096), doc="The side of an image; unset, 224 (`imagenet`) or the data set's own."),
    Key("image_channels", integer(1, 3), doc="1 or 3; unset, 3 in the `imagenet` family, else the data set's own."),
    Key("flip", boolean, doc="Mirror training images at random; unset, true except for `digits` and `mnist`."),
    Key("crop_padding", integer(0, 4096), doc="Zeros around a random `cifar` crop; unset, 1, 2 or 4, by data set."),
    Key("normalise_input", boolean, False, aliases=("normalize_input",), doc="Divide by ImageNet's deviations too."),
    Key("image_mean", _colours(number()), doc="Taken off the colours, where white is 1; unset, ImageNet's means."),
    Key("image_std", _colours(positive), doc="Then divides them; unset, as `normalise_input` says."),
    Key(
        "crop_pct",
        either(number(0.01, 1), choice(WHOLE)),
        doc="The part of the short side that evaluation keeps, in whole pixels, or `whole`; unset, exactly 224/256.",
    ),
    Key("resample", choice(*FILTERS), doc="Pillow's filter for evaluation, such as `bicubic`; unset, `bilinear`."),
    COMMITS,
    Key("mixup_alpha", number(0), 0.0, doc="Blend each image with a neighbour, by a Beta(a, a) draw; 0 is off."),
    Key("cutmix_lambda", _FRACTION, 1.0, doc="The part of its area that an image keeps under CutMix; 1 is off."),
    Key(
        "pipeline_num_parallel",
        integer(1, 1024),
        role=FREE,
        doc="Micro-batches decoded at once; unset, one for each core, up to 16.",
    ),
)

_LAYOUT = (
    *(key for key in PLANNER_KEYS if key.name == "device_memory"),
    Key("pipeline", boolean, True, FREE, doc="False makes the model one stage, whatever the other keys say."),
    Key("pipeline_splits", list_of(text), (), FREE, doc="The first layer of each stage after the first, or `auto`."),
    Key("shards", integer(1), role=FREE, doc="Devices for each replica; unset, one for each stage, or 2 under `auto`."),
    Key("device_mapping", list_of(integer(0)), role=FREE, doc="Each stage's device; unset, it follows from `shards`."),
)

_OPTIMISERS = choice("SGD", "momentum", "RMSprop", "LARS")
_OPTIMISER = (
    Key("optimiser", _OPTIMISERS, "SGD", aliases=("optimizer",), doc="`SGD`, `momentum`, `RMSprop` or `LARS`."),
    Key("momentum", _FRACTION, 0.9, doc="The momentum of every optimiser but SGD."),
    Key("rmsprop_decay", _FRACTION, 0.9, doc="The decay of RMSprop's mean square."),
    Key("rmsprop_epsilon", positive, 1e-3, doc="What RMSprop adds to its mean square."),
    Key("lars_eeta", positive, 1e-3, doc="LARS's trust coefficient."),
    Key("lars_epsilon", number(0), 0.0, doc="What LARS adds to the denominator of its ratio."),
    Key(
        "lars_weight_decay",
        number(0),
        doc="LARS's own decay; 0 takes the value of `weight_decay`; unset, 1e-6 (`cifar`) or 1e-4 (`imagenet`).",
    ),
    Key(
        "weight_decay",
        number(0),
        doc="An L2 term in the gradient; unset, 1e-6 (`cifar`), 1e-4 (`imagenet`), or 0 with LARS or no family.",
    ),
    Key("wd_exclude", list_of(text), doc="Parts of the names to spare decay; unset, `beta` and `gamma` in `imagenet`."),
    Key("BN_decay", _FRACTION, 0.97, doc="The decay of batch norm's moving statistics, applied once a step."),
    Key("loss_scaling", either(positive, choice("dynamic")), 128.0, doc="The loss scale, or `dynamic`; it cancels."),
    Key(
        "lr_scale",
        positive,
        doc="Divides the rate and multiplies the gradients; unset, the loss scale for SGD and momentum, else 1.",
    ),
    Key("label_smoothing", _FRACTION, 0.0, doc="The weight that the training loss takes from the true class."),
    Key("smooth_over", choice("others", "all"), "others", doc="The classes that get that weight: `others` or `all`."),
    Key("weight_avg_exp", _unsupported_averaging, doc="Refused: averaging the weights is not supported."),
)

_SCHEDULE = for_commands(
    Key(
        "epochs",
        positive,
        role=FREE,
        doc="The run's length, unless `num_train_steps` is set; unset, 160 (`cifar`) or 100 (`imagenet`).",
    ),
    Key("lr_schedule", choice(*RESNET_SCHEDULES), RESNET_SCHEDULES[0], doc="How the rate changes over the run."),
    Key("abs_learning_rate", positive, doc="The peak rate; unset, 2^`base_learning_rate_exponent` x the global batch."),
    Key(
        "base_learning_rate_exponent",
        number(-64, 64),
        doc="log2 of the peak rate for each example; unset, -6 (`cifar`), or -8 with SGD and else -11 (`imagenet`).",
    ),
    Key("warmup_epochs", number(0), 5.0, doc="The length of a linear ramp that multiplies the schedule."),
    Key(
        "learning_rate_schedule",
        list_of(_FRACTION),
        doc="When `stepped` drops, as fractions of the run; unset, 0.5, 0.75 or (`imagenet`) 0.3, 0.6, 0.8, 0.9.",
    ),
    Key("learning_rate_decay", positive, doc="For `stepped`: the factor of each drop; unset, 0.1."),
    Key("abs_end_learning_rate", number(0), doc="For `polynomial_decay_lr`: the last rate; unset, 1e-5 of the peak."),
    Key("poly_lr_decay_power", positive, doc="For `polynomial_decay_lr`: the power; unset, 2."),
    Key("lr_drops", integer(1), doc="For `exponential`: the number of equal parts of the run."),
    Key("lr_decay_rate", positive, doc="For `exponential`: the factor after each part."),
    Key(
        "steps_per_rate",
        integer(0),
        doc="Steps that share the rate of their middle; unset, those of one of Graphcore's calls. 0 reads the rate at "
        "the start of each call.",
    ),
    Key(
        "logs_per_epoch",
        positive,
        role=FREE,
        doc="Sets `steps_per_logs`, which then caps `device_iterations` and the default of `steps_per_rate`.",
    ),
    Key("ckpts_per_epoch", number(0), role=FREE, doc="Checkpoints in an epoch; 0 saves only at the end."),
    Key("epochs_per_ckpt", number(0), role=FREE, doc="Epochs between checkpoints; it wins over `ckpts_per_epoch`."),
)

_IPU_ONLY = (
    Key(
        "available_memory_proportion",
        list_of(_FRACTION),
        role=IPU,
        doc="The part of an IPU's memory that an op may use: one value, or two for each stage (convolution, matmul).",
    ),
    Key("enable_half_partials", boolean, role=IPU, doc="IPUs keep partial sums in float16."),
    Key("disable_variable_offloading", boolean, role=IPU, doc="Keep the optimiser's state in the IPUs' own memory."),
    Key("enable_conv_dithering", boolean, role=IPU, doc="Poplar's option `enableConvDithering`."),
    Key("gather_conv_output", boolean, role=IPU, doc="Poplar's option `gatherConvOutput`."),
    Key("stable_norm", boolean, role=IPU, doc="The IPUs' option `use_stable_statistics`, for their norms."),
    Key("identical_replica_seeding", boolean, role=IPU, doc="Give the IPUs of all replicas the same seed."),
    Key("max_cross_replica_buffer_size", integer(0), role=IPU, doc="Bytes of cross-replica sums that IPUs merge."),
    Key("max_reduce_many_buffer_size", integer(0), role=IPU, doc="Bytes of reductions that IPUs merge."),
    Key("min_remote_tensor_size", integer(0), role=IPU, doc="The fewest bytes of a tensor that an IPU offloads."),
    Key("num_io_tiles", integer(0), role=IPU, doc="Tiles of each IPU that are kept for input and output."),
    Key("prefetch_depth", integer(0), role=IPU, doc="Micro-batches that an IPU's infeed fetches ahead."),
    Key(
        "internal_exchange_optimisation_target",
        choice("cycles", "memory", "balanced"),
        role=IPU,
        doc="What Poplar optimises exchanges for: `cycles`, `memory` or `balanced`.",
    ),
    *without_effect(boolean, IPU, "eight_bit_io", "force_unstable_norm", "fused_preprocessing", "mlperf_logging"),
    *without_effect(boolean, IPU, "only_use_slic_vmac_16", "rts", "standard_imagenet"),
    *without_effect(integer(0), IPU, "ckpt_epochs_offset", "gcl_max_broadcast_size"),
    *without_effect(path, IPU, "executable_cache_path"),
)

KEYS = (*NETWORK_KEYS, *_DATA, *_LAYOUT, *_OPTIMISER, *_SCHEDULE, *_IPU_ONLY)
