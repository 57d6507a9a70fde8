"""The `pipestages` command."""

import argparse
import contextlib
import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Callable, Iterator, Optional, Sequence

import pipestages
from pipestages.base import values
from pipestages.base.failures import Ended, RunFailed, exit_status
from pipestages.cli import console
from pipestages.cli.bench.arguments import add_bench_command
from pipestages.cli.launch.arguments import (
    CLUSTER_COMMANDS,
    add_cluster_arguments,
    add_launch_command,
    add_secret_command,
    cluster_options,
)
from pipestages.cli.parsing import Parser, argument_type
from pipestages.cluster import join_cluster, layout, leave_cluster
from pipestages.config.reader import parse_override
from pipestages.errors import UserError
from pipestages.run.job import DEFAULT_CONFIG, Job, load_job


def main(argv: Optional[Sequence[str]] = None) -> int:
    """Runs one command and returns its exit status."""
    try:
        arguments = _parser().parse_args(argv)
        with console.messages(arguments.verbose), _cluster_joined(arguments):
            arguments.run(arguments)
    except (UserError, RunFailed, OSError, KeyboardInterrupt) as error:
        print(f"pipestages: {'Interrupted.' if isinstance(error, KeyboardInterrupt) else error}", file=sys.stderr)
        return exit_status(error)
    except Ended as end:
        return end.status
    return 0


@contextlib.contextmanager
def _cluster_joined(arguments: argparse.Namespace) -> Iterator[None]:
    """Joins the cluster, if there is one. Only the chief runs the block, and it leaves before it reports an error."""
    if arguments.command in CLUSTER_COMMANDS and layout.is_described():
        with console.loading_quietly():
            importlib.import_module("pipestages.tfcompat")
        join_cluster(**cluster_options(arguments))
    elif arguments.command != "launch":
        layout.forget_description()
    try:
        yield
    except BaseException as error:
        leave_cluster(exit_status(error))
        raise
    leave_cluster()


def _calling(module: str, function: str, *options: str) -> Callable[[argparse.Namespace], None]:
    """A command that takes the job, and then the values of these options."""

    def command(arguments: argparse.Namespace) -> None:
        job = _job(arguments)
        getattr(_load(module), function)(job, *(getattr(arguments, name) for name in options))

    return command


def _plan(arguments: argparse.Namespace) -> None:
    job = _job(arguments)
    if arguments.no_costs:
        _load("run.saved_plan").load_plan(job.model, job.output)
        _load("cli.plan").plan(job.model, job.output if arguments.output else None)
    else:
        _load("cli.plan").plan_with_costs(job, bool(arguments.output), arguments.measure)


def _verify(arguments: argparse.Namespace) -> None:
    job = _job(arguments)
    _load("cli.verify").verify(
        job.model, arguments.steps, arguments.tolerance, job.output if arguments.output else None
    )


def _job(arguments: argparse.Namespace) -> Job:
    with console.loading_quietly():
        return load_job(arguments.config, arguments.name, list(map(parse_override, arguments.set)), arguments.output)


def _load(module: str) -> ModuleType:
    """Imports a command's module late, so that `--help` and a faulty file do not wait for TensorFlow."""
    with console.loading_quietly():
        return importlib.import_module(f"pipestages.{module}")


def _parser() -> argparse.ArgumentParser:
    parser = Parser(prog="pipestages", description="Pipeline-parallel training for TensorFlow 1-style graphs.")
    parser.add_argument("--version", action="version", version=f"pipestages {pipestages.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    commands.required = True

    def add(name: str, run: Callable[[argparse.Namespace], None], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=run)
        _add_common_arguments(command)
        if name in CLUSTER_COMMANDS:
            add_cluster_arguments(command)
        return command

    training = _calling("run.training", "train", "stop_after")
    train = add("train", training, "train, then evaluate; resumes if the output folder holds a checkpoint")
    add("eval", _calling("run.inference", "evaluate"), "score the trained weights on the evaluation data")
    add("predict", _calling("run.inference", "predict"), "write predictions from the trained weights")
    add(
        "export", _calling("cli.export", "export"), "write the trained model as a SavedModel that needs only TensorFlow"
    )
    plan = add("plan", _plan, "show the resolved config, the stages and the predicted step; needs no data")
    verify = add("verify", _verify, "compare every variable after pipelined and unpipelined steps")

    count = argument_type(values.integer(1))
    train.add_argument("--stop-after", type=count, metavar="N", help="save and stop after N more steps")
    depth = plan.add_mutually_exclusive_group()
    depth.add_argument("--measure", action="store_true", help="also run a few steps, and write their trace")
    depth.add_argument("--no-costs", action="store_true", help="leave out times and sizes, which need the model built")
    verify.add_argument("--steps", type=count, default=3, metavar="N", help="steps to compare (default: %(default)s)")
    verify.add_argument(
        "--tolerance",
        type=argument_type(values.number(0)),
        default=1e-4,
        help="difference allowed, as a share of a variable's update (default: %(default)s)",
    )
    add_bench_command(commands)
    add_launch_command(commands, parser)
    add_secret_command(commands)
    return parser


def _add_common_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "config",
        nargs="?",
        default=DEFAULT_CONFIG,
        metavar="CONFIG",
        help="a YAML or JSON file, or the name of a bundled config (default: %(default)s)",
    )
    command.add_argument("--name", metavar="ENTRY", help="the entry to use, in a file that has several")
    command.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a key; repeatable")
    command.add_argument(
        "--output", metavar="DIR", help=f"the run's folder (default: save_path, or {Path('runs/NAME')})"
    )
    command.add_argument("--verbose", action="store_true", help="show TensorFlow's own messages too")
