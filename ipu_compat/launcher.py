"""Runs an unedited script as `python` would, with `ipu_compat` installed."""

import argparse
import importlib.machinery
import importlib.util
import os
import runpy
import sys
from typing import Sequence

from ipu_compat import limits
from ipu_compat.installation import install


def main(arguments: Sequence[str]) -> None:
    """Runs the script. Its exceptions, `SystemExit` among them, pass through, and so give the exit status."""
    parser = _parser()
    options = parser.parse_args(arguments)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("name the script to run")
    if options.ipus is not None and options.ipus < 1:
        parser.error(f"--ipus must be 1 or more, not {options.ipus}")
    program = command[0]
    if not (options.module or os.path.isfile(program) or os.path.isfile(os.path.join(program, "__main__.py"))):
        parser.error(f"there is no script {program!r}")
    # `python -m` put the working folder first. Its modules must not be taken for TensorFlow's or ours.
    own_folder = [sys.path.pop(0)] if sys.path[0] in ("", os.getcwd()) else []
    sys.path.extend(own_folder)
    sys.argv = list(command)
    install(hardware_limits=options.hardware_limits, ipus=options.ipus)
    _search_first(os.getcwd() if options.module else os.path.dirname(os.path.realpath(program)))
    if not options.module:
        runpy.run_path(program, run_name="__main__")
    elif importlib.util.find_spec(program.partition(".")[0]) is None:
        parser.error(f"there is no module {program!r}")
    else:
        runpy.run_module(program, run_name="__main__", alter_sys=True)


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
        usage=f"%(prog)s [{limits.FLAG}] [--ipus N] [-m] SCRIPT [ARGS...]",
        description="Run a script that was written for Graphcore's TensorFlow 1 on stock TensorFlow.",
        allow_abbrev=False,
    )
    parser.add_argument(
        limits.FLAG, dest="hardware_limits", action="store_false", help="accept what only an IPU would refuse"
    )
    parser.add_argument(
        "--ipus", type=int, metavar="N", help="the number of IPUs, for a script that configures after it has built"
    )
    parser.add_argument("-m", dest="module", action="store_true", help="SCRIPT is the name of a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]", help="passed on unread")
    return parser
