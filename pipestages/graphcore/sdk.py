"""Looks up the installed SDK's functions and their keywords, by inspection: its version number is never read."""

import importlib
import inspect
from typing import Any, Callable, Dict, Mapping, Optional

from pipestages.core.backends import VENDOR_PACKAGE
from pipestages.errors import UserError

_PIPELINING = ("ops.pipelining_ops",)
# Each name's modules, the newest release's first.
_MODULES = {
    "pipeline": _PIPELINING,
    "PipelineSchedule": _PIPELINING,
    "PipelineStageOptions": _PIPELINING,
    "OptimizerFunctionOutput": _PIPELINING,
    "RecomputationMode": _PIPELINING,
    "recomputation_checkpoint": _PIPELINING,
    "GradientAccumulationReductionMethod": ("gradient_accumulation", "optimizers.gradient_accumulation_optimizer"),
    "IPUInfeedQueue": ("ipu_infeed_queue",),
    "IPUOutfeedQueue": ("ipu_outfeed_queue",),
    "IPUOutfeedMode": ("ipu_outfeed_queue",),
    "CrossReplicaOptimizer": ("optimizers.cross_replica_optimizer",),
    "cross_replica_sum": ("ops.cross_replica_ops",),
    "replication_index": ("ops.replication_ops",),
    "compile": ("ipu_compiler",),
    "ipu_scope": ("scopes",),
}
_ELSEWHERE = ("config", "utils")
# The release that brought each keyword, by the published signatures. For messages only.
_FIRST_RELEASE = {
    "gradient_accumulation_count": "1.3",
    "batch_serialization_iterations": "1.3",
    "offload_activations": "1.3",
    "offload_gradient_accumulation_buffers": "1.3",
    "offload_weights": "1.3",
    "prefetch_depth": "1.3",
    "replicated_optimizer_state_sharding": "1.3",
    "replicated_weight_sharding": "1.3",
    "gradient_accumulation_dtype": "1.4",
    "recomputation_mode": "1.4",
    "wait_for_completion": "2.0",
    "accumulate_outfeed": "2.1",
    "accumulate_outfeed_dtype": "2.1",
    "apply_gradients_args": "2.1",
    "apply_gradients_kwargs": "2.1",
    "compute_gradients_args": "2.1",
    "compute_gradients_kwargs": "2.1",
    "outfeed_mask": "2.2",
    "slice_options": "2.3",
    "buffer_depth": "2.4",
    "optimise_latency": "2.5",
    "reduction_method": "2.5",
}


def find(name: str) -> Any:
    """The vendor's object of that name, or None if this release has none."""
    for path in _MODULES.get(name, _ELSEWHERE):
        try:
            module = importlib.import_module(f"{VENDOR_PACKAGE}.{path}")
        except ModuleNotFoundError as error:
            _, is_vendors, missing = (error.name or "").partition("python.ipu")
            if not (is_vendors and f".{path}.".startswith(missing + ".")):  # the SDK lacks something that it needs
                raise
        else:
            if hasattr(module, name):
                return getattr(module, name)
    return None


def get(name: str) -> Any:
    found = find(name)
    if found is None:
        raise UserError(f"The installed Graphcore SDK has no {name}. pipestages knows the releases 1.2 to 3.4.")
    return found


def parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def takes(name: str, parameter: str) -> bool:
    return parameter in parameters(get(name))


def accepted(function: Callable[..., Any], keywords: Mapping[str, Any]) -> Dict[str, Any]:
    """`keywords` without those that are None. Any that `function` lacks are refused."""
    given = {name: value for name, value in keywords.items() if value is not None}
    known = parameters(function)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
    missing = sorted(name for name in given if name not in known)
    if missing and not takes_any:
        releases = [_FIRST_RELEASE.get(name, "") for name in missing]
        raise refusal(" and ".join(missing), max(releases) if all(releases) else None)
    return given


def call(symbol: str, **keywords: Any) -> Any:
    """Call by keyword, since releases insert parameters in the middle. None stands for the vendor's default."""
    function = get(symbol)
    return function(**accepted(function, keywords))


def refusal(option: str, release: Optional[str], way_out: str = "Leave it out") -> UserError:
    """The error for what this release lacks. `release` is the first that has it, or None if that is not known."""
    other = f"SDK {release} or later" if release else "an SDK that has it"
    return UserError(f"The installed Graphcore SDK cannot honour {option}. {way_out}, or use {other}.")


def queues_need_replicas() -> bool:
    """Up to 2.0, a queue has to be told the number of replicas. 2.1 keeps the parameter, but with no default count."""
    parameter = parameters(get("IPUOutfeedQueue")).get("replication_factor")
    return parameter is not None and parameter.default is not None
