"""`pipestages bench`, from the arguments to the exit status."""

import argparse
import logging
from pathlib import Path
from typing import Any, Dict, List, Optional, Sequence

from pipestages.base.failures import RunFailed, Stopped
from pipestages.base.filesystem.paths import AnyPath
from pipestages.base.signals import deferred_signals
from pipestages.cli import console
from pipestages.cli.bench import checks, output, processes, tables
from pipestages.cli.bench.chart import draw_chart
from pipestages.cli.bench.comparison import compare, read_earlier
from pipestages.cli.bench.files.entries import read_runs
from pipestages.cli.bench.runs import TIMING_KEYS, Run, Status
from pipestages.cli.bench.summary import Record, measured, summarise
from pipestages.config.checked import parse_layer
from pipestages.config.reader import find_config, parse_override
from pipestages.errors import UserError
from pipestages.run.storage import folder

_BUNDLED = "benchmarks"

_logger = logging.getLogger(__name__)


def bench(arguments: argparse.Namespace) -> None:
    """Lists or measures the runs. Raises RunFailed at the end if any has failed."""
    file = find_config(arguments.file, _BUNDLED)
    earlier = read_earlier(arguments.compare) if arguments.compare else None
    keys = {key.name: key for key in TIMING_KEYS}
    timing = parse_layer(keys, {name: getattr(arguments, name) for name in keys})
    overrides = list(map(parse_override, arguments.set))
    with console.loading_quietly():  # A model may load TensorFlow to read its config.
        selected = checks.select(read_runs(file), arguments.name)
        runs = checks.check(selected, overrides, timing)
        checks.refuse_faulty_overrides(selected, runs)
    if arguments.list or all(run.status is Status.SKIPPED for run in runs):
        _logger.info("%s", tables.listing(runs, arguments.verbose))
        if not arguments.list:
            raise UserError("Nothing was measured, because every run was skipped.")
    else:
        target = output.choose_folder(arguments.output, file)
        with folder.locked(target):
            output.claim(target, arguments.overwrite)
            runs = _Benchmark(file, runs, target, earlier).measure(arguments.verbose)
    failed = sum(run.status is Status.FAILED for run in runs)
    if failed:
        raise RunFailed(f"{failed} of {len(runs)} runs failed.")


class _Benchmark:
    """The runs and their measurements so far. The files are rewritten after each, so an interruption loses little."""

    def __init__(self, file: Path, runs: Sequence[Run], target: AnyPath, earlier: Optional[Dict[str, Record]]) -> None:
        self._file, self._runs, self._target, self._earlier = file, list(runs), target, earlier
        self._measurements: List[List[Dict[str, Any]]] = [[] for _ in runs]

    def measure(self, verbose: bool) -> List[Run]:
        """Gives every run its first repeat, then its second, so that a machine that drifts affects them all alike."""
        self._save(finished=False)
        try:
            with deferred_signals() as signals:
                for repeat in range(max(run.timing.repeats for run in self._runs)):
                    for place, run in enumerate(self._runs):
                        if run.status is Status.OK and repeat < run.timing.repeats:
                            self._repeat(place, signals, verbose)
                            self._save(finished=False)
        except Stopped:
            self._report(finished=False)
            raise
        self._report(finished=True)
        return self._runs

    def _repeat(self, place: int, signals: List[int], verbose: bool) -> None:
        run, measurements = self._runs[place], self._measurements[place]
        title = f"{run.name}, repeat {len(measurements) + 1} of {run.timing.repeats}"
        log = output.log_file(self._target, place + 1, run.name)
        try:
            measurements.append(processes.measure_apart(run, log, signals, verbose))
        except RunFailed as failure:
            self._runs[place] = run.ended(Status.FAILED, failure)
            _logger.info("%s: failed. Its log is %s", title, log)
        else:
            _logger.info("%s: throughput: %.2f samples/sec,", title, measurements[-1]["samples_per_second"])

    def _save(self, finished: bool) -> List[Record]:
        records = list(map(summarise, self._runs, self._measurements))
        if self._earlier is not None:
            for record in records:
                record["comparison"] = compare(record, self._earlier.get(record["name"]))
        output.write_results(self._target, records, file=str(self._file), finished=finished)
        return records

    def _report(self, finished: bool) -> None:
        records = self._save(finished)
        _logger.info("\n%s\n", tables.results_table(records))
        if measured(records):
            draw_chart(self._target / output.CHART, self._file.name, records)
            if self._earlier is not None and not any(record["comparison"] for record in records):
                _logger.warning("There are no ratios: the earlier result has no run of the same name and mode.")
        _logger.info("Results: %s", self._target)
