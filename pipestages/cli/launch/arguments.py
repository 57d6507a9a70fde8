"""The arguments of `launch` and `secret`, and those that every command on a cluster takes."""

import argparse
import dataclasses
import os
import sys
from typing import Any, Dict

from pipestages.base import values
from pipestages.cli.launch.supervisor import MAX_WORKERS, launch
from pipestages.cli.parsing import Parser, argument_type
from pipestages.cluster.options import SECONDS, ClusterOptions
from pipestages.cluster.transport.secret import make_secret, secret_path
from pipestages.errors import UserError, suggest

CLUSTER_COMMANDS = ("train", "eval", "predict", "verify")


def add_launch_command(commands: Any, main_parser: argparse.ArgumentParser) -> None:
    summary = "run a command, or a Python script, on several worker processes"
    command = commands.add_parser("launch", help=summary, description=summary, allow_abbrev=False)
    command.set_defaults(run=lambda arguments: _launch(arguments, main_parser), verbose=False)
    _add_options(command)
    command.add_argument("program", metavar="COMMAND", help=f"{', '.join(CLUSTER_COMMANDS)} or SCRIPT.py")
    command.add_argument("words", nargs=argparse.REMAINDER, metavar="...", help="its arguments").required = False


def add_secret_command(commands: Any) -> None:
    summary = "make the secret that the hosts of a cluster know each other by"
    command = commands.add_parser("secret", help=summary, description=summary, allow_abbrev=False)
    command.set_defaults(run=_secret, verbose=False)
    command.add_argument("file", nargs="?", metavar="FILE", help="where to write it (default: where workers look)")


def add_cluster_arguments(command: argparse.ArgumentParser) -> None:
    group, seconds = command.add_argument_group("on a cluster"), argument_type(SECONDS)
    group.add_argument(
        "--worker-timeout", type=seconds, metavar="SECONDS", help="to report a dead or hung worker (default: 30)"
    )
    group.add_argument(
        "--start-timeout", type=seconds, metavar="SECONDS", help="to report one that never starts (default: the same)"
    )
    group.add_argument(
        "--secret-file", metavar="FILE", help="what several hosts know each other by (default: that of `secret`)"
    )
    group.add_argument(
        "--trusted-network",
        action="store_const",
        const=True,
        help="use open ports and no secret: whoever can reach a worker can run code as you",
    )


def cluster_options(arguments: argparse.Namespace) -> Dict[str, Any]:
    """The keywords of `join_cluster`."""
    return {field.name: getattr(arguments, field.name) for field in dataclasses.fields(ClusterOptions)}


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


def _secret(arguments: argparse.Namespace) -> None:
    path = secret_path(ClusterOptions.resolve(secret_file=arguments.file).secret_file)
    print(f"Wrote a new secret to {path}." if make_secret(path) else f"Kept the secret that is in {path} already.")
    print("Every host needs a copy that only you can read. Whoever has it can run code on your clusters.")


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
