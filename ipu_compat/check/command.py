"""Reads the files, and prints the report."""

import collections
import contextlib
import os
import sys
from pathlib import Path
from typing import DefaultDict, Dict, Iterator, List, Mapping, Sequence

from ipu_compat import sources, symbols, tf1
from ipu_compat.check.catalogue import Catalogue, Verdict
from ipu_compat.check.uses import uses_in
from ipu_compat.patches import Patches
from ipu_compat.symbols import Support

_SHOWN = {Support.SUPPORTED: 1, Support.WITHOUT_EFFECT: 1, Support.REFUSED: 5}  # how many places of each name

_Places = Mapping[Verdict, Dict[str, None]]  # in the order of reading, and each once


def check(paths: Sequence[Path]) -> int:
    """Print the Graphcore names in these scripts, notebooks and folders.

    Returns:
        The exit status: 2 if something could not be read, or else 1 if a name is refused, or else 0.
    """
    faults: List[str] = []
    files = list(dict.fromkeys(file for path in paths for file in sources.files_in(path, faults.append)))
    if not files:
        faults.append(f"There is no .py or .ipynb file in {', '.join(map(str, paths))}.")
    places = _places(files, faults.append) if files else {}
    for line in _report(places, faults, len(files)):
        print(line.encode(sys.stdout.encoding or "utf-8", "backslashreplace").decode(sys.stdout.encoding or "utf-8"))
    return 2 if faults else int(any(verdict.support is Support.REFUSED for verdict in places))


def _places(files: Sequence[Path], complain: sources.Complain) -> _Places:
    catalogue = _catalogue()
    places: DefaultDict[Verdict, Dict[str, None]] = collections.defaultdict(dict)
    for file in files:
        for use in uses_in(sources.pieces_of(file, complain)):
            verdict = catalogue.verdict(use)
            if verdict:
                places[verdict][f"{use.place}:{use.line}"] = None
    return places


def _catalogue() -> Catalogue:
    """Loads TensorFlow as a run would, since the symbols are declared where they are implemented."""
    patches = Patches()
    with contextlib.ExitStack() as restore:
        restore.callback(patches.undo)
        patches.set_item(os.environ, "TF_CPP_MIN_LOG_LEVEL", os.environ.get("TF_CPP_MIN_LOG_LEVEL", "3"))
        tf1.prepare(patches)
        from ipu_compat.tf1.view import lost_symbols
        from pipestages.tfcompat import IS_TF1

        (declared, aliases), lost = symbols.declared(), [] if IS_TF1 else lost_symbols()
    return Catalogue([*declared, *lost], aliases, sorted({".".join(one.modules[0].split(".")[:2]) for one in lost}))


def _report(places: _Places, faults: Sequence[str], files: int) -> Iterator[str]:
    """What is in the way comes last, where a terminal leaves it in sight."""
    counts = []
    for support in Support:
        verdicts = sorted((verdict for verdict in places if verdict.support is support), key=lambda one: one.name)
        counts.append(f"{len(verdicts)} {support.value}")
        if verdicts:
            yield f"{support.value.capitalize()}:"
            yield from (line for verdict in verdicts for line in _entry(verdict, list(places[verdict])))
            yield ""
    if faults:
        yield from ["Not read:", *(f"  {fault}" for fault in faults), ""]
    yield f"Names in {files} file(s): {', '.join(counts)}.{' The list may be incomplete.' if faults else ''}"


def _entry(verdict: Verdict, places: Sequence[str]) -> Iterator[str]:
    shown = places[: _SHOWN[verdict.support]]
    more = f" and {len(places) - len(shown)} more" if len(places) > len(shown) else ""
    yield f"  {verdict.name}  ({', '.join(shown)}{more})"
    if verdict.note and verdict.support is not Support.SUPPORTED:
        yield f"      {verdict.note}"
