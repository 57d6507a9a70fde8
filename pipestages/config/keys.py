"""What a config key is, and the keys that every model has."""

import enum
import re
from dataclasses import dataclass, replace
from typing import Any, List, Mapping, Tuple, Union

from pipestages import precision
from pipestages.base.values import ValueType, boolean, choice, integer, list_of, number, path, text
from pipestages.core.kernels import Kernels
from pipestages.schedule import PipelineSchedule, Schedule


class Role(enum.Enum):
    """The roles of config keys, which say whether a resumed run may change one.

    Attributes:
        RESULT: the trained weights depend on it, so a resumed run must keep it.
        FREE: the length of the run, cuts, devices, speed, logging or evaluation. A resumed run may change it.
        IPU: free too, and without effect on the engine, which says so once.
    """

    RESULT = "result"
    FREE = "free"
    IPU = "ipu"


FREE, IPU = Role.FREE, Role.IPU


@dataclass(frozen=True)
class Key:
    """The declaration of one config key.

    Attributes:
        name: the key's main name. Letter case does not matter, and a hyphen stands for an underscore.
        type: checks and converts a value, or raises ValueError; `pipestages.run.values` has the usual ones.
        default: the value where the key is absent, null or empty. It is not passed through `type`.
        role: whether a resumed run may change the key.
        aliases: other names of the key.
        commands_only: the key steers the data, the loop or the output, so only the commands act on it.
            In a script's `opts` it is reported and left to the script.
        doc: one sentence that says what the key does, for the table of keys.
    """

    name: str
    type: ValueType
    default: Any = None
    role: Role = Role.RESULT
    aliases: Tuple[str, ...] = ()
    commands_only: bool = False
    doc: str = ""


def for_commands(*keys: Key) -> List[Key]:
    """These keys, marked as `commands_only`."""
    return [replace(key, commands_only=True) for key in keys]


def without_effect(value_type: ValueType, role: Role, *names: str) -> List[Key]:
    """Keys that exist only so that Graphcore's configs load."""
    return [Key(name, value_type, role=role, doc="Accepted from Graphcore's configs; no effect.") for name in names]


def _schedule(value: Any) -> Union[str, Schedule]:
    """A schedule's name. A script may also give a table of its own."""
    return value if isinstance(value, Schedule) else choice(*PipelineSchedule.__members__)(value)


def _switches(value: Any) -> Union[bool, List[bool]]:
    return list_of(boolean)(value) if isinstance(value, (list, tuple)) else boolean(value)


def _kernels(value: Any) -> str:
    return str(Kernels.parse(value))


def _size(value: Any) -> int:
    match = re.fullmatch(r"([\d.e+_]+) *(?:([kmgt])(i?))?b?", str(value).strip().lower())
    try:
        digits, prefix, binary = match.groups() if match else ("", "", "")
        return integer(1)(round(number()(digits) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")))
    except (ValueError, OverflowError):
        raise ValueError("expected a number of bytes, or a size such as 900MB or 1.5GiB") from None


def is_auto(config: Mapping[str, Any]) -> bool:
    """Whether the planner chooses the cuts."""
    splits = config.get("pipeline_splits")
    return [str(name).lower() for name in (splits if isinstance(splits, (list, tuple)) else [splits])] == ["auto"]


def left_to_planner(config: Any) -> List[str]:
    """The keys of a `Config` whose defaults do not apply, because the planner chooses."""
    names = ("pipeline_schedule", "enable_recomputation") if is_auto(config) else ()
    return [name for name in names if name not in config.given]


# For a model whose `program` uses `Model.automatic_assignment`.
PLANNER_KEYS = (
    Key("pipeline_splits", choice("auto"), role=FREE, doc="`auto` has the planner choose the cuts."),
    Key("shards", integer(1), 2, FREE, doc="Devices for each replica; the planner takes it as an upper limit."),
    *for_commands(Key("device_memory", _size, role=FREE, doc="Each device's memory, such as `900MB`, for planning.")),
)

# `mapping.pipeline_keywords` hands these to `pipeline()`.
_PIPELINE = (
    Key(
        "gradient_accumulation_count",
        integer(1, 2**31 - 1),
        1,
        aliases=("pipeline_depth",),
        doc="Micro-batches in a step, for each replica.",
    ),
    Key("replicas", integer(1), 1, doc="Copies of the pipeline, whose gradients are averaged."),
    Key(
        "precision_policy",
        precision.config_value,
        aliases=("gaudi_config",),
        doc="A precision policy: `bfloat16`, `float16`, a mapping or a file; unset, nothing is cast.",
    ),
    Key("pipeline_schedule", _schedule, "Interleaved", FREE, doc="The name of a member of `PipelineSchedule`."),
    Key("enable_recomputation", _switches, False, FREE, doc="Redo forward passes to save memory; or a list by stage."),
    Key("merge_weight_gradients", integer(1, 1024), 1, FREE, doc="Micro-batches in one product for a weight gradient."),
    Key("kernels", _kernels, role=FREE, doc="Fixes the kernels, as in `xla=all in_flight=2`; unset, they are chosen."),
)

_RUN = for_commands(
    Key("micro_batch_size", integer(1), 1, doc="Examples in a micro-batch."),
    Key("device_iterations", integer(1), 1, doc="Steps for each call into TensorFlow, all at one learning rate."),
    Key("generated_data", boolean, False, doc="Train and evaluate on random data."),
    Key("init_checkpoint", path, doc="Weights to start from, at step 0."),
    Key("num_train_steps", integer(1), role=FREE, aliases=("iterations",), doc="Steps in the whole run."),
    Key("read_on_workers", boolean, role=FREE, doc="Whether each replica of a cluster reads its own part of the data."),
    Key("validation", boolean, True, FREE, doc="Whether `train` ends with an evaluation."),
    Key("save_path", path, role=FREE, doc="The output folder, unless `--output` is given; unset, `runs/NAME`."),
    Key("restore_dir", path, role=FREE, doc="A run, or one checkpoint of it, to go on from."),
    Key("steps_per_ckpts", integer(0), 1000, FREE, doc="Steps between checkpoints; 0 saves only at the end."),
    Key("max_to_keep", integer(0), 5, FREE, doc="Checkpoints to keep; 0 keeps all."),
    Key("steps_per_logs", integer(1), 1, FREE, doc="Steps between rows of `history.jsonl`."),
    Key(
        "steps_per_tensorboard",
        integer(-1),
        role=FREE,
        doc="Steps between TensorBoard scalars, by default `steps_per_logs`; 0 or -1 writes none.",
    ),
    Key("progress_bar", boolean, True, FREE, doc="Show a bar on a terminal, rather than a line every ten seconds."),
)

COMMON_KEYS = (
    Key("model", text, doc="`resnet`, `bert` or `package.module:name`; Graphcore's BERT files need none."),
    Key("seed", integer(0, 2**31 - 1), 0, doc="Fixes the initial weights, data order, augmentation and dropout."),
    *_PIPELINE,
    *_RUN,
)
