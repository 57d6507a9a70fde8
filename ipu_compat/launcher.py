"""Runs an unedited script as `python` would, with `ipu_compat` installed."""

import argparse
import importlib.machinery
import importlib.util
import itertools
import os
import runpy
import sys
from pathlib import Path
from typing import List, NoReturn, Sequence

from ipu_compat import limits
from ipu_compat.check.command import check
from ipu_compat.installation import install
from ipu_compat.symbols import NotSupported
from ipu_compat.tf2 import detection

_SETTINGS = ("hardware_limits", "ipus", "allow_recompute", "batch_norm_replicas")


def main(arguments: Sequence[str]) -> None:
    """Runs the script. Its exceptions, `SystemExit` among them, pass through, and so give the exit status."""
    parser = _parser()
    options = parser.parse_args(arguments)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("name the script or folder to check" if options.check else "name the script to run")
    for flag, count in [("--ipus", options.ipus), ("--batch-norm-replicas", options.batch_norm_replicas)]:
        if count is not None and count < 1:
            parser.error(f"{flag} must be 1 or more, not {count}")
    if options.check:
        _check(parser, command, options.module)
    program = command[0]
    if not (options.module or os.path.isfile(program) or os.path.isfile(os.path.join(program, "__main__.py"))):
        parser.error(f"there is no script {program!r}")
    sys.path.extend(_take_working_folder())
    sys.argv = list(command)
    _install(parser, options, _choice(options, program))
    _search_first(os.getcwd() if options.module else os.path.dirname(os.path.realpath(program)))
    if not options.module:
        runpy.run_path(program, run_name="__main__")
    elif importlib.util.find_spec(program.partition(".")[0]) is None:
        parser.error(f"there is no module {program!r}")
    else:
        runpy.run_module(program, run_name="__main__", alter_sys=True)


def _choice(options: argparse.Namespace, program: str) -> detection.Choice:
    if options.tensorflow:
        return detection.Choice(options.tensorflow, "--tensorflow says so")
    if options.module:
        script = detection.main_file(program, [os.getcwd(), *sys.path])
        return detection.choose(script, Path.cwd() if script is None else detection.root_of(script, program))
    script = Path(os.path.realpath(program))
    script = script / "__main__.py" if script.is_dir() else script
    return detection.choose(script, script.parent)


def _install(parser: argparse.ArgumentParser, options: argparse.Namespace, choice: detection.Choice) -> None:
    settings = {name: getattr(options, name) for name in _SETTINGS}
    said = f"a TensorFlow {choice.version} program, since {choice.reason}."
    said += "" if options.tensorflow else f" --tensorflow {3 - choice.version} overrides that."
    try:
        if install(**settings, tensorflow=choice.version):
            print(f"ipu_compat: running {said}", file=sys.stderr)
    except NotSupported as error:
        parser.error(f"this is {said} {error}")


def _check(parser: argparse.ArgumentParser, paths: Sequence[str], is_module: bool) -> NoReturn:
    if is_module:
        parser.error("--check takes the path of a module, without -m")
    for path in itertools.filterfalse(os.path.exists, paths):
        parser.error(f"there is no file or folder {path!r}")
    if _take_working_folder() and Path(__file__).resolve().parents[1] == Path.cwd().resolve():
        sys.path.append(os.getcwd())  # a clone of ours. Nothing may be imported from any other folder.
    sys.exit(check([Path(path) for path in paths]))


def _take_working_folder() -> List[str]:
    """`python -m` put the working folder first. Its modules must not be taken for TensorFlow's or ours."""
    return [sys.path.pop(0)] if sys.path[0] in ("", os.getcwd()) else []


def _search_first(folder: str) -> None:
    sys.path.insert(0, folder)
    # A project may well have an `estimators` of its own. Ours is loaded, and is needed by that name no longer.
    theirs = importlib.machinery.PathFinder.find_spec("estimators", [folder])
    if theirs is not None and theirs.origin != getattr(sys.modules.get("estimators"), "__file__", None):
        for name in [name for name in sys.modules if name.partition(".")[0] == "estimators"]:
            del sys.modules[name]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m ipu_compat",
        usage="%(prog)s [OPTIONS] [-m] SCRIPT [ARGS...]\n       %(prog)s --check PATH [PATH...]",
        description="Run a script that was written for Graphcore's TensorFlow 1 or 2 on stock TensorFlow.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--tensorflow",
        type=int,
        choices=(1, 2),
        help="the version that it was written for (default: as its text shows)",
    )
    parser.add_argument(
        limits.FLAG, dest="hardware_limits", action="store_false", help="accept what only an IPU would refuse"
    )
    parser.add_argument(
        "--ipus", type=int, metavar="N", help="the number of IPUs, for a script that configures after it has built"
    )
    parser.add_argument(
        "--allow-recompute", action="store_true", default=None, help="such a script is going to set allow_recompute"
    )
    parser.add_argument(
        "--batch-norm-replicas", type=int, metavar="N", help="it is going to pool batch norm over N replicas"
    )
    parser.add_argument(
        "--check", action="store_true", help="run nothing, but list the Graphcore names in scripts, notebooks, folders"
    )
    parser.add_argument("-m", dest="module", action="store_true", help="SCRIPT is the name of a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]", help="passed on unread")
    return parser
