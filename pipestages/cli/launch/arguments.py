"""The arguments of `launch`, and those that every command on a cluster takes."""

import argparse
import os
import sys
from typing import Any, Dict

from pipestages.base import values
from pipestages.cli.launch.supervisor import MAX_WORKERS, launch
from pipestages.cli.parsing import Parser, argument_type
from pipestages.cluster.options import SECONDS, ClusterOptions
from pipestages.errors import UserError, suggest

CLUSTER_COMMANDS = ("train", "eval", "predict", "verify")


def add_launch_command(commands: Any, main_parser: argparse.ArgumentParser) -> None:
    summary = "run a command, or a Python script, on several worker processes"
    command = commands.add_parser("launch", help=summary, description=summary, allow_abbrev=False)
    command.set_defaults(run=lambda arguments: _launch(arguments, main_parser), verbose=False)
    _add_options(command)
    command.add_argument("program", metavar="COMMAND", help=f"{', '.join(CLUSTER_COMMANDS)} or SCRIPT.py")
    command.add_argument("words", nargs=argparse.REMAINDER, metavar="...", help="its arguments").required = False


def add_cluster_arguments(command: argparse.ArgumentParser) -> None:
    group, seconds = command.add_argument_group("on a cluster"), argument_type(SECONDS)
    group.add_argument(
        "--worker-timeout", type=seconds, metavar="SECONDS", help="to report a dead or hung worker (default: 30)"
    )
    group.add_argument(
        "--start-timeout", type=seconds, metavar="SECONDS", help="to report one that never starts (default: the same)"
    )
    group.add_argument(
        "--trusted-network", action="store_const", const=True, help="let other machines reach, and use, the workers"
    )


def cluster_options(arguments: argparse.Namespace) -> Dict[str, Any]:
    """The keywords of `join_cluster`."""
    return {name: getattr(arguments, name) for name in ("worker_timeout", "start_timeout", "trusted_network")}


def _add_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--workers",
        type=argument_type(values.integer(1, MAX_WORKERS)),
        metavar="N",
        help="processes to start; without it, this host's one task of the cluster in TF_CONFIG or Slurm",
    )
    command.add_argument(
        "--max-restarts",
        type=argument_type(values.integer(0)),
        default=0,
        metavar="N",
        help="times to start again, from the last checkpoint, after a worker is lost (default: 0)",
    )
    add_cluster_arguments(command)


def _launch(arguments: argparse.Namespace, main_parser: argparse.ArgumentParser) -> None:
    program, words = arguments.program, arguments.words
    if program in CLUSTER_COMMANDS:
        options_parser = Parser(prog="pipestages launch", add_help=False, allow_abbrev=False)
        _add_options(options_parser)
        arguments, words = options_parser.parse_known_args(words, arguments)  # they may follow the command too
        inner = main_parser.parse_args([program, *words])  # so that a mistake is reported once, and at once
        if arguments.max_restarts and getattr(inner, "stop_after", None):
            raise UserError("--stop-after would count afresh after each restart. Leave out it or --max-restarts.")
        command = [sys.executable, "-m", "pipestages", program, *words]
    elif program.endswith(".py"):
        if not os.path.isfile(program):
            raise UserError(f"There is no script {program}.")
        command = [sys.executable, program, *words]
    else:
        hint = suggest(program, CLUSTER_COMMANDS)
        raise UserError(f"launch runs {', '.join(CLUSTER_COMMANDS)} or a .py file, not {program!r}.{hint}")
    cluster = ClusterOptions.resolve(**cluster_options(arguments))
    launch(command, arguments.workers, arguments.max_restarts, cluster)
