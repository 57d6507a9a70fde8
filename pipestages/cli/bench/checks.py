"""Picks the runs and resolves their configs, so that most faults are known before anything is timed."""

import dataclasses
import fnmatch
import json
import re
from typing import Dict, List, Sequence, Tuple

from pipestages.base.documents import normal_spelling
from pipestages.base.notices import report_once
from pipestages.base.text import shorten
from pipestages.cli.bench.runs import DEFAULT_STEPS, Run, Settings, Status, Timing
from pipestages.errors import UserError, suggest
from pipestages.run.job import load_model
from pipestages.run.model import Mode

_VARIABLE = re.compile(r"\$\{?(\w+)")


def select(runs: List[Run], patterns: Sequence[str]) -> List[Run]:
    """The runs whose name, or whose entry's name, matches a pattern. No patterns select all."""
    for pattern in patterns:
        if not any(_matches(run, pattern) for run in runs):
            entries = list(dict.fromkeys(run.entry for run in runs))
            raise UserError(f"No run matches {pattern!r}. The entries: {shorten(entries)}.{suggest(pattern, entries)}")
    return [run for run in runs if not patterns or any(_matches(run, pattern) for pattern in patterns)]


def check(runs: Sequence[Run], overrides: Sequence[Settings], timing: Settings) -> List[Run]:
    """The runs under the command line's --set and timing. Each has its config, or has failed or been skipped."""
    checked = [_check(run, overrides, timing) if run.status is Status.OK else run for run in runs]
    unused = sorted({flag for run in checked if run.status is Status.OK for flag in run.unused})
    if unused:
        report_once(f"These flags have no effect here: {', '.join(unused)}.")
    return _without_duplicates(checked) if overrides else checked


def refuse_faulty_overrides(before: Sequence[Run], checked: Sequence[Run]) -> None:
    """Refuses a --set that leaves nothing to measure, of runs that were sound without it."""
    failed = [run for run in checked if run.status is Status.FAILED]
    if not failed or any(run.status is Status.OK for run in checked):
        return
    if any(run.status is Status.OK and _check(run, (), {}).status is Status.OK for run in before):
        raise UserError(f"With --set, no run is left to measure. {failed[0].name}: {failed[0].reason}")


def _matches(run: Run, pattern: str) -> bool:
    pattern = pattern.lower().replace("[", "[[]")  # The names of runs hold lists.
    return any(fnmatch.fnmatchcase(name.lower(), pattern) for name in (run.entry, run.name))


def _check(run: Run, overrides: Sequence[Settings], timing: Settings) -> Run:
    # A parameter that --set replaces no longer describes the run.
    replaced = set() if run.translated else {normal_spelling(key) for layer in overrides for key in layer}
    parameters = {key: value for key, value in run.parameters.items() if normal_spelling(key) not in replaced}
    changed = dataclasses.replace(run, parameters=parameters).overridden(*overrides).timed(timing)
    try:
        changed = _resolved(changed)
    except UserError as error:
        untranslatable = run.translated and not (overrides and _loads(run))
        return changed.ended(Status.SKIPPED if untranslatable else Status.FAILED, error)
    except Exception as error:  # A fault in one model's code must not end the other runs.
        return changed.ended(Status.FAILED, f"{type(error).__name__}: {error}")
    unset = _VARIABLE.search(" ".join(value for value in changed.config.values() if isinstance(value, str)))
    if run.translated and unset and not changed.config["generated_data"]:
        return changed.ended(Status.SKIPPED, f"${unset.group(1)} is not set. Set it, or add --set generated_data=true.")
    return changed


def _loads(run: Run) -> bool:
    try:
        load_model(*run.layers)
    except UserError:
        return False
    return True


def _resolved(run: Run) -> Run:
    config = load_model(*run.layers).config
    steps, warmup_steps = _length(run.timing, config)
    run = run.timed({"steps": steps, "warmup_steps": warmup_steps})
    if run.mode is Mode.TRAIN and config["device_iterations"] > steps:
        report_once("device_iterations is lowered to the number of timed steps, where it is higher.")
        return _resolved(run.overridden({"device_iterations": steps}))
    return dataclasses.replace(run, config=dict(config))


def _length(timing: Timing, config: Settings) -> Tuple[int, int]:
    """The timed steps and the warm-up. A short `num_train_steps` spends at most half on the warm-up."""
    if timing.steps is not None or config["num_train_steps"] is None:
        return timing.steps or DEFAULT_STEPS, timing.warmup_steps
    after_first = max(config["num_train_steps"] - 1, 1)
    warmup_steps = min(timing.warmup_steps, after_first // 2)
    return after_first - warmup_steps, warmup_steps


def _without_duplicates(runs: Sequence[Run]) -> List[Run]:
    """Keeps only the first of the runs that --set has made the same."""
    first: Dict[Tuple[str, str], Run] = {}
    kept: Dict[str, Run] = {}
    for run in runs:
        twin = first.setdefault((run.entry, json.dumps(run.config)), run) if run.status is Status.OK else run
        kept.setdefault(
            run.name, run if twin is run else run.ended(Status.SKIPPED, "--set makes it like an earlier run.")
        )
    return list(kept.values())
