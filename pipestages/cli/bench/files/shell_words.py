"""Takes one of Graphcore's commands apart. The text is data: nothing in it is ever run."""

import os
import re
import shlex
from dataclasses import dataclass
from typing import Any, Dict, List, Mapping, Optional, Sequence

from pipestages.base.documents import normal_spelling
from pipestages.errors import UserError

MAX_CHARACTERS = 20_000

_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
_SHELL_SYNTAX = re.compile(r"[;&|<>`]|\$\(")
_PYTHON = re.compile(r"python[\d.]*")
_FLAG = re.compile(r"--?[A-Za-z]")
# The flags with which each launcher is told how many copies to start.
_LAUNCHERS = {"poprun": ("num_replicas",), "mpirun": ("np", "n")}

Flags = Dict[str, Any]


@dataclass(frozen=True)
class Command:
    """A script's file name and flags, and the replicas that its launcher asks for.

    A flag holds text, a list if several words follow it, or True if none does.
    """

    script: str
    flags: Flags
    replicas: Optional[str]


def parse_command(text: str, parameters: Mapping[str, Any]) -> Command:
    """Reads `[LAUNCHER FLAGS...] python SCRIPT FLAGS...`, after filling in each `{parameter}`."""
    words = _split(_fill(text, parameters))
    python = next((place for place, word in enumerate(words) if _PYTHON.fullmatch(os.path.basename(word))), None)
    if python is None or python + 1 == len(words):
        raise UserError("The command does not start a Python script.")
    script, *arguments = words[python + 1 :]
    if arguments and not _FLAG.match(arguments[0]):
        raise UserError(f"There is no counterpart of `{script} {arguments[0]}`.")
    return Command(os.path.basename(script), _flags(arguments), _replicas(words[:python]))


def _fill(text: str, parameters: Mapping[str, Any]) -> str:
    length = len(text)

    def value(placeholder: Any) -> str:
        nonlocal length
        if placeholder.group(1) not in parameters:
            raise UserError(f"The command uses {placeholder.group()}, which is not among its parameters.")
        filling = str(parameters[placeholder.group(1)] or "")
        length += len(filling)
        return filling if length <= MAX_CHARACTERS else ""

    text = _PLACEHOLDER.sub(value, text)
    if length > MAX_CHARACTERS:
        raise UserError(f"The command is longer than the limit of {MAX_CHARACTERS:,} characters.")
    return text


def _split(text: str) -> List[str]:
    syntax = _SHELL_SYNTAX.search(text)
    if syntax:
        raise UserError(f"The command has `{syntax.group()}`, which needs a shell, and no command is given to one.")
    try:
        return shlex.split(text.replace("\\\n", " "))
    except ValueError as error:
        raise UserError(f"The command cannot be split into words: {str(error).lower()}.") from None


def _replicas(launcher: Sequence[str]) -> Optional[str]:
    if not launcher:
        return None
    program = os.path.basename(launcher[0])
    if program not in _LAUNCHERS:
        raise UserError(f"The command starts with {program!r}; the known launchers are {' and '.join(_LAUNCHERS)}.")
    flags = _flags(launcher[1:])
    return next((flags[name] for name in _LAUNCHERS[program] if name in flags), None)


def _flags(words: Sequence[str]) -> Flags:
    found: Dict[str, List[str]] = {}
    following: List[str] = []
    for word in words:
        if _FLAG.match(word):
            name, equals, value = word.lstrip("-").partition("=")
            following = found[normal_spelling(name)] = [value] if equals else []
        else:
            following.append(word)
    return {name: given[0] if len(given) == 1 else given or True for name, given in found.items()}
