"""The vendor's configuration object: an `IPUConfig` from SDK 2.1 on, and before that a protocol buffer."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any, Callable, Dict, Mapping, NamedTuple, Optional, Sequence, Tuple

from pipestages.base.values import checked, choice
from pipestages.core.plain import as_list
from pipestages.errors import UserError
from pipestages.graphcore import sdk


@dataclass(frozen=True)
class Summary:
    """The IPU counts and switches of a configuration. None stands for what the options do not show.

    Attributes:
        counts: the IPUs of each TensorFlow device. An entry is None if they are chosen by id.
    """

    counts: Optional[Tuple[Optional[int], ...]] = None
    recompute: Optional[bool] = None
    io_tiles: bool = False

    def count(self, ordinal: int) -> Optional[int]:
        if self.counts is None:
            return None
        return self.counts[ordinal] if ordinal < len(self.counts) else 0


_OLDER_SCHEDULERS = ("Clustering", "PostOrder", "LookAhead", "ShortestPath")


def _rounding(is_on: bool) -> Any:
    behaviour = sdk.find("StochasticRoundingBehaviour")  # a plain bool until 2.4
    return is_on if behaviour is None else behaviour.from_bool(is_on)


def _scheduler(name: str) -> Any:
    algorithms = sdk.get("SchedulingAlgorithm")
    for algorithm in algorithms:
        if algorithm.name.replace("_", "") == name.replace("_", "").upper():
            return algorithm
    raise UserError(f"scheduler is {name!r}; the choices are {', '.join(algorithm.name for algorithm in algorithms)}.")


def _older_scheduler(name: Optional[str]) -> Optional[str]:
    """Before there was an enum, a scheduler had a name, and no name stood for the best."""
    chosen = checked("scheduler", (name or "ChooseBest").replace("_", ""), choice("ChooseBest", *_OLDER_SCHEDULERS))
    return chosen if chosen in _OLDER_SCHEDULERS else None


def _option(name: str) -> Callable[[Any], Dict[str, str]]:
    return lambda value: {name: str(value).lower()}


class _Setting(NamedTuple):
    """Where a config key goes in an `IPUConfig`. A dict is merged into the one that is there."""

    paths: str
    convert: Callable[[Any], Any] = lambda value: value


_BUFFER = "optimizations.maximum_{}_buffer_size"
SETTINGS = {
    "stochastic_rounding": _Setting("floating_point_behaviour.esr", _rounding),
    "fp_exceptions": _Setting(" ".join(f"floating_point_behaviour.{flag}" for flag in ("inv", "div0", "oflo"))),
    "scheduler": _Setting("scheduling.algorithm", _scheduler),
    "no_outlining": _Setting("optimizations.enable_graph_outlining", lambda is_off: not is_off),
    "min_remote_tensor_size": _Setting("optimizations.minimum_remote_tensor_size"),
    "max_cross_replica_sum_buffer_size": _Setting(_BUFFER.format("cross_replica_sum")),
    "max_cross_replica_buffer_size": _Setting(_BUFFER.format("cross_replica_sum")),
    "max_reduce_scatter_buffer_size": _Setting(_BUFFER.format("reduce_scatter")),
    "max_reduce_many_buffer_size": _Setting(_BUFFER.format("reduce_many")),
    "num_io_tiles": _Setting("io_tiles.num_io_tiles"),
    "stable_norm": _Setting("norms.use_stable_statistics"),
    "enable_conv_dithering": _Setting("convolutions.poplar_options", _option("enableConvDithering")),
    "gather_conv_output": _Setting("convolutions.poplar_options", _option("gatherConvOutput")),
    "internal_exchange_optimisation_target": _Setting(
        "compilation_poplar_options", _option("opt.internalExchangeOptimisationTarget")
    ),
}


def make_options(counts: Sequence[int], recompute: bool, settings: Mapping[str, Any]) -> Any:
    """The configuration that selects so many IPUs for each TensorFlow device. `settings` has keys of `SETTINGS`."""
    selection = list(counts) if len(counts) > 1 else counts[0]
    if sdk.find("IPUConfig") is None:
        return _make_older_options(selection, recompute, dict(settings))
    options = sdk.call("IPUConfig")
    options.auto_select_ipus, options.allow_recompute = selection, recompute
    if settings.get("num_io_tiles"):
        options.io_tiles.place_ops_on_io_tiles = True
    for key, given in settings.items():
        value = SETTINGS[key].convert(given)
        for path in SETTINGS[key].paths.split():
            try:
                _assign(options, path, value)
            except (AttributeError, ValueError):  # the vendor's answer to a name that it does not know is the latter
                raise sdk.refusal(f"the key {key}, as its IPUConfig has no {path}", None) from None
    return options


def apply_options(options: Any) -> None:
    if hasattr(options, "configure_ipu_system"):
        options.configure_ipu_system()
    else:
        sdk.call("configure_ipu_system", config=options)


def summarise(options: Any) -> Summary:
    if hasattr(options, "configure_ipu_system"):
        counts = as_list(_read(options, "auto_select_ipus")) or [None] * len(as_list(_read(options, "select_ipus")))
        return Summary(tuple(counts), _read(options, "allow_recompute"), bool(_read(options, "io_tiles.num_io_tiles")))
    if not hasattr(options, "device_config") and sdk.find("create_ipu_config") is None:
        raise TypeError(f"The IPUs' options must be an IPUConfig, not {type(options).__name__}.")
    # No release has confirmed the names of these fields, so none of them has to exist.
    devices = _read(options, "device_config")
    return Summary(
        None if devices is None else tuple(_read(device, "auto_count") or None for device in devices),
        _read(options, "speed_size_config.allow_recompute"),
        bool(_read(options, "num_io_tiles")),
    )


def _make_older_options(selection: Any, recompute: bool, settings: Dict[str, Any]) -> Any:
    rounding, exceptions = settings.pop("stochastic_rounding", None), settings.pop("fp_exceptions", None)
    options = sdk.call(
        "create_ipu_config",
        scheduler_selection=_older_scheduler(settings.pop("scheduler", None)),
        disable_graph_outlining=settings.pop("no_outlining", None),
        max_cross_replica_sum_buffer_size=settings.pop(
            "max_cross_replica_sum_buffer_size", settings.pop("max_cross_replica_buffer_size", None)
        ),
    )
    for key, value in settings.items():
        if value:
            raise sdk.refusal(f"the key {key}, which pipestages sets through IPUConfig", "2.1")
    options = sdk.get("auto_select_ipus")(options, selection)
    if recompute:
        options = sdk.get("set_recomputation_options")(options, allow_recompute=True)
    if rounding is None and exceptions is None:
        return options
    # This setter switches on every flag that it is not given.
    flags = {**dict.fromkeys(("inv", "div0", "oflo"), bool(exceptions)), "esr": bool(rounding), "nanoo": False}
    setter = sdk.find("set_floating_point_behaviour_options")
    try:
        inspect.signature(setter).bind(options, **flags)  # no release has confirmed their names
    except TypeError:
        if rounding or exceptions:
            raise sdk.refusal(f"the key {'stochastic_rounding' if rounding else 'fp_exceptions'}", "2.1") from None
        return options
    return setter(options, **flags)


def _read(options: Any, path: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), options)
    except (AttributeError, ValueError):
        return None


def _assign(options: Any, path: str, value: Any) -> None:
    *groups, name = path.split(".")
    group = functools.reduce(getattr, groups, options)
    before = getattr(group, name)
    setattr(group, name, {**before, **value} if isinstance(value, dict) else value)
