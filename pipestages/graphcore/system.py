"""Keeps the process's one IPU configuration in step with the graph that is about to run.

The vendor has no argument for replicas or recomputation. It makes as many replicas as the configured IPUs have room
for, so a configuration that is left over from another pipeline would silently change the batch size.
"""

import functools
import importlib
from dataclasses import dataclass, field
from typing import Any, Dict, List, Mapping, NamedTuple, Optional

from pipestages.base.notices import report_once
from pipestages.core.backends import VENDOR_PACKAGE, before_sessions
from pipestages.errors import UserError
from pipestages.graphcore import config, sdk
from pipestages.tfcompat import tf

_NEEDS = ("pipestages", "ipus")
_SEEDING = ("ipu_replica_identical_seed", "identical_replica_seeding")
# Keys that take effect in other ways: the infeed reads the first, and the models pass the rest to pipeline().
_USED_ELSEWHERE = """
    prefetch_depth available_memory_proportion partials_type enable_half_partials variable_offloading
    disable_variable_offloading
"""


class Need(NamedTuple):
    """The IPUs and the recomputation that one pipeline needs of the TensorFlow device with this ordinal."""

    ordinal: int
    ipus: int
    recompute: bool


@dataclass
class _State:
    """The process's IPU configuration, and where it came from.

    Attributes:
        settings: the IPU keys of the run's config.
        given: the configuration that the program passed to `configure`.
        made: what the configuration was made from, if it was made here.
        reported: what the SDK reported just after it was last configured from here.
    """

    settings: Dict[str, Any] = field(default_factory=dict)
    given: Optional[config.Summary] = None
    made: object = None
    reported: Optional[config.Summary] = None


@functools.lru_cache(maxsize=1)
def _state_of(package: object) -> _State:
    return _State()


def _state() -> _State:
    """The state of the loaded SDK. A process that swaps the SDK for another has configured nothing yet."""
    return _state_of(importlib.import_module(VENDOR_PACKAGE))


def configure(options: Any) -> None:
    """Configure the IPUs with the program's own options. Pipelines then keep them, and are checked against them.

    Args:
        options: an `IPUConfig`, or before SDK 2.1 the result of `create_ipu_config`. With None, pipelines configure the
            IPUs for themselves again.
    """
    summary = None if options is None else config.summarise(options)
    if options is not None:
        _apply(options)
    _state().given = summary


def use_settings(settings: Mapping[str, Any]) -> None:
    """Put these IPU keys of a config, such as `stochastic_rounding`, into the configurations that are made here."""
    _state().settings = dict(settings)
    known = {*config.SETTINGS, *_SEEDING, *_USED_ELSEWHERE.split()}
    unused = sorted(key for key, value in settings.items() if value and key not in known)
    if unused:
        report_once(f"These keys have no effect in pipestages, on IPUs either: {', '.join(unused)}.")


def settings() -> Mapping[str, Any]:
    return _state().settings


def has_io_tiles() -> bool:
    own = _programs_own(_reported())
    return own.io_tiles if own else bool(_state().settings.get("num_io_tiles"))


def require(need: Need) -> None:
    """Meet `need` now, so that a plain session works, and again whenever a `Session` opens on this graph."""
    with tf.init_scope():
        graph = tf.get_default_graph()
    _meet(graph.get_collection(_NEEDS) + [need])
    graph.add_to_collection(_NEEDS, need)
    before_sessions(graph, _prepare)


def _prepare(graph: tf.Graph) -> None:
    needs = graph.get_collection(_NEEDS)
    _meet(needs)
    if graph.seed is None:
        return
    if sdk.find("reset_ipu_seed") is None:
        report_once("The installed Graphcore SDK has no reset_ipu_seed, so the graph's seed does not reach the IPUs.")
        return
    identical = any(_state().settings.get(key) for key in _SEEDING) or None
    for ordinal in sorted({need.ordinal for need in needs}):
        device = f"/device:IPU:{ordinal}" if ordinal else None
        sdk.call("reset_ipu_seed", seed=graph.seed, device=device, experimental_identical_replicas=identical)


def _meet(needs: List[Need]) -> None:
    reported = _reported()
    own = _programs_own(reported)
    if own is not None:
        for need in needs:
            _check(need, own)
        return
    chosen = {key: value for key, value in _state().settings.items() if key in config.SETTINGS}
    wanted = (_counts(needs), any(need.recompute for need in needs), chosen)
    if wanted != _state().made or reported != _state().reported:
        _apply(config.make_options(*wanted))
        _state().made = wanted


def _counts(needs: List[Need]) -> List[int]:
    counts = []
    for ordinal in range(1 + max(need.ordinal for need in needs)):
        sizes = sorted({need.ipus for need in needs if need.ordinal == ordinal})
        if not sizes:
            raise UserError(
                f"A pipeline has a device_ordinal above {ordinal}, but none says how many IPUs device {ordinal} has. "
                "Pass an IPUConfig to pipestages.graphcore.configure first."
            )
        if len(sizes) > 1:
            raise UserError(
                f"Pipelines in this graph take {' and '.join(map(str, sizes))} IPUs of device {ordinal}, which has one "
                "size. Give each a graph or a device_ordinal of its own."
            )
        counts += sizes
    return counts


def _check(need: Need, own: config.Summary) -> None:
    count = own.count(need.ordinal)
    if count is None:
        reason = "are configured by options that hide their number" if own.counts is None else "are selected by id"
        report_once(f"The IPUs {reason}, so it is not checked that device {need.ordinal} has {need.ipus}.")
    elif count != need.ipus:
        raise UserError(
            f"The pipeline takes {need.ipus} IPUs (its devices, rounded up to a power of two, times replicas), but the "
            f"program has configured {count} for device {need.ordinal}. Make auto_select_ipus and replicas agree."
        )
    if need.recompute and own.recompute is False:
        raise UserError("recompute is True, but the program has configured the IPUs without allow_recompute. Set it.")


def _programs_own(reported: Optional[config.Summary]) -> Optional[config.Summary]:
    """The configuration in force, if the program chose it: through `configure`, or by calling the SDK itself."""
    return _state().given if reported == _state().reported else reported


def _apply(options: Any) -> None:
    with tf.Graph().as_default():
        config.apply_options(options)
    _state().made, _state().reported = None, _reported()


def _reported() -> Optional[config.Summary]:
    """The options in force, if there are any and this release can tell.

    How `get_ipu_config` answers, and how it says that nothing is configured, are from memory. It only serves to notice
    a configuration that the program made behind our back, so any other behaviour counts as no answer.
    """
    try:
        with tf.Graph().as_default():
            answer = sdk.get("get_ipu_config")()
        summary = config.summarise(answer[0] if isinstance(answer, (list, tuple)) else answer)
    except Exception:
        return None
    return summary if summary.counts else None
