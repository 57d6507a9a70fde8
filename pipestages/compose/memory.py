"""Memory proportions, in each form that configs use, as per-stage compiler options."""

from typing import Any, Dict, List, Optional, Sequence, Tuple, Union

from pipestages.core.options import PipelineStageOptions
from pipestages.errors import UserError, suggest

_FORMS = ("stage", "device", "operation")
_PARTIALS_TYPES = {"half": "half", "float16": "half", "float": "float", "float32": "float"}
_Proportions = Union[float, str, Sequence[Union[float, str]], None]
_Pair = Tuple[Optional[str], Optional[str]]  # for convolutions, for matmuls


def stage_options(
    proportions: _Proportions,
    devices: Sequence[int],
    per: Optional[str] = None,
    partials_type: Optional[str] = None,
    matmul_only: bool = False,
) -> Optional[List[PipelineStageOptions]]:
    """One `PipelineStageOptions` for each stage, or None if there is nothing to set.

    Args:
        proportions: None, one value for all stages, or a list. Values are numbers or strings, above 0 and at most 1.
        devices: the device of each stage.
        per: what the list has an entry for: "stage", "device", or "operation" (two for each stage: convolution,
            then matmul). None goes by its length, and refuses one that has two meanings.
        partials_type: "half" or "float", for convolutions and matmuls alike; None is the compiler's default.
        matmul_only: leave the convolutions' proportion at the compiler's default.
    """
    if per is not None and per not in _FORMS:
        raise UserError(f"per is {per!r}; the choices are {', '.join(_FORMS)}.{suggest(per, _FORMS)}")
    values = [_proportion(value) for value in _as_list(proportions)]
    partials = _partials(partials_type)
    if not values and not partials:
        return None
    return [
        PipelineStageOptions(_options(None if matmul_only else convolution, partials), _options(matmul, partials))
        for convolution, matmul in _per_stage(values, devices, per)
    ]


def _per_stage(values: List[str], devices: Sequence[int], per: Optional[str]) -> List[_Pair]:
    stage_count, device_count = len(devices), max(devices) + 1
    if len(values) <= 1:
        value = values[0] if values else None
        return [(value, value)] * stage_count
    readings: Dict[str, List[_Pair]] = {}
    if len(values) == stage_count:
        readings["stage"] = list(zip(values, values))
    # Graphcore's BERT configs index the list by device even where it is as long as the stages.
    if len(values) == device_count or (per == "device" and len(values) == stage_count > device_count):
        readings["device"] = [(values[device], values[device]) for device in devices]
    if len(values) == 2 * stage_count:
        readings["operation"] = list(zip(values[::2], values[1::2]))

    forms = _FORMS if per is None else (per,)
    fitting = [form for form in forms if form in readings]
    if not fitting:
        lengths = {
            "stage": f"{stage_count} (one for each stage)",
            "device": f"{device_count} (one for each device)",
            "operation": f"{2 * stage_count} (convolution and matmul for each of {stage_count} stages)",
        }
        expected = " or ".join(lengths[form] for form in forms)
        raise UserError(f"available_memory_proportion has {len(values)} values, but needs 1 or {expected}.")
    if any(readings[form] != readings[fitting[0]] for form in fitting):
        raise UserError(
            f"The {len(values)} values of available_memory_proportion could be per {' or per '.join(fitting)}, "
            f"which differ for the device mapping {list(devices)}. Say which with `per`."
        )
    return readings[fitting[0]]


def _as_list(proportions: Any) -> Sequence[Union[float, str]]:
    if isinstance(proportions, str):
        return proportions.replace(",", " ").split()
    if proportions is None:
        return []
    return list(proportions) if hasattr(proportions, "__len__") else [proportions]


def _proportion(value: Union[float, str]) -> str:
    try:
        number = float(str(value))
    except ValueError:
        number = 0.0
    if not 0 < number <= 1:
        raise UserError(f"available_memory_proportion holds {value!r}; each value must be above 0 and at most 1.")
    return str(number)


def _partials(partials_type: Optional[str]) -> Dict[str, str]:
    if not partials_type:
        return {}
    name = str(partials_type).strip().lower()
    if name not in _PARTIALS_TYPES:
        raise UserError(f"partials_type is {partials_type!r}; the choices are half and float.")
    return {"partialsType": _PARTIALS_TYPES[name]}


def _options(proportion: Optional[str], partials: Dict[str, str]) -> Dict[str, str]:
    return partials if proportion is None else {"availableMemoryProportion": proportion, **partials}
