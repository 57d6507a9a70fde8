"""What a config key is, and the keys that every model has."""

import enum
import re
from dataclasses import dataclass
from typing import Any, List, Mapping, Tuple

from pipestages import precision
from pipestages.base import values
from pipestages.core.kernels import Kernels


class Role(enum.Enum):
    """What a key's value bears on."""

    RESULT = "result"  # The trained weights depend on it, so a resumed run must keep it.
    FREE = "free"  # Length of the run, cuts, devices, speed, logging, evaluation: a resumed run may change it.
    IPU = "ipu"  # Free too, and without effect on the engine, which says so once.


@dataclass(frozen=True)
class Key:
    """One config key. `default` stands where the key is absent, null or empty, and is not passed through `type`."""

    name: str
    type: values.ValueType
    default: Any = None
    role: Role = Role.RESULT
    aliases: Tuple[str, ...] = ()
    doc: str = ""


def _schedule_name(value: Any) -> str:
    from pipestages.schedule import PipelineSchedule

    return values.choice(*(schedule.name for schedule in PipelineSchedule))(value)


def _size(value: Any) -> int:
    match = re.fullmatch(r"([\d.e+_]+) *(?:([kmgt])(i?))?b?", str(value).strip().lower())
    try:
        number, prefix, binary = match.groups() if match else ("", "", "")
        return values.integer(1)(
            round(values.number()(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
        )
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
    Key("pipeline_splits", values.choice("auto"), role=Role.FREE),
    Key("shards", values.integer(1), 2, Role.FREE),
    Key("device_memory", _size, role=Role.FREE),
)

COMMON_KEYS = (
    Key("model", values.text),
    Key("seed", values.integer(0, 2**31 - 1), 0),
    Key("micro_batch_size", values.integer(1), 1),
    Key("gradient_accumulation_count", values.integer(1, 2**31 - 1), 1, aliases=("pipeline_depth",)),
    Key("replicas", values.integer(1), 1),
    Key("device_iterations", values.integer(1), 1),
    Key("generated_data", values.boolean, False),
    Key("init_checkpoint", values.path),
    Key("precision_policy", precision.config_value, aliases=("gaudi_config",)),
    Key("num_train_steps", values.integer(1), role=Role.FREE, aliases=("iterations",)),
    Key("pipeline_schedule", _schedule_name, "Interleaved", Role.FREE),
    Key("enable_recomputation", values.boolean, False, Role.FREE),
    Key("merge_weight_gradients", values.integer(1, 1024), 1, Role.FREE),
    Key("kernels", lambda value: str(Kernels.parse(value)), role=Role.FREE),
    Key("read_on_workers", values.boolean, role=Role.FREE),
    Key("validation", values.boolean, True, Role.FREE),
    Key("save_path", values.path, role=Role.FREE),
    Key("restore_dir", values.path, role=Role.FREE),
    Key("steps_per_ckpts", values.integer(0), 1000, Role.FREE),
    Key("max_to_keep", values.integer(0), 5, Role.FREE),
    Key("steps_per_logs", values.integer(1), 1, Role.FREE),
    Key("steps_per_tensorboard", values.integer(-1), role=Role.FREE),
    Key("progress_bar", values.boolean, True, Role.FREE),
)
