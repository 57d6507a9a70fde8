"""Tells from a program's text whether it is for Graphcore's TensorFlow 1 or 2. Nothing of it is run.

A program for TensorFlow 2 has to show it, by a name that cannot work in a graph. All others are taken for TensorFlow 1.
"""

import ast
import enum
import os
from pathlib import Path
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence

from ipu_compat.sources import pieces_of

MAX_FILES = 500


class _Sign(enum.Enum):
    SWITCH = "disable_v2_behavior disable_eager_execution"
    GRAPH = (
        "Session InteractiveSession MonitoredTrainingSession placeholder ipu_compiler IPUEstimator IPUPipelineEstimator"
    )
    STRATEGY = "IPUStrategy IPUStrategyV1"
    KERAS = (
        "set_pipelining_options set_pipeline_stage_assignment set_gradient_accumulation_options steps_per_execution "
        "jit_compile experimental_compile"
    )


_SIGNS = {word: sign for sign in _Sign for word in sign.value.split()}
_ONLY_AFTER_TF = ("Session", "placeholder")  # others have a Session too, and `tf.compat.v1.Session` is TensorFlow 2's
# The first rule that fits decides: a sign, whether it has to be in the script itself, and the version.
_RULES = [
    (_Sign.SWITCH, True, 1),
    (_Sign.STRATEGY, True, 2),
    (_Sign.GRAPH, True, 1),
    (_Sign.SWITCH, False, 1),
    (_Sign.STRATEGY, False, 2),
    (_Sign.GRAPH, False, 1),
    (_Sign.KERAS, False, 2),
]


class Choice(NamedTuple):
    version: int
    reason: str


def choose(script: Optional[Path], root: Path) -> Choice:
    """By the script, and by the modules below `root` that it imports."""
    found = [_signs(path, tree) for path, tree in _program(script, root).items()]
    for sign, in_script, version in _RULES:
        for signs in found[:1] if in_script else found:
            if sign in signs:
                return Choice(version, signs[sign])
    return Choice(1, "nothing in it needs TensorFlow 2")


def main_file(module: str, folders: Sequence[str]) -> Optional[Path]:
    """What `python -m` would run, found without importing its packages."""
    places = [Path(folder, *module.split(".")) for folder in folders]
    files = (path for place in places for path in (place / "__main__.py", Path(f"{place}.py")))
    return next(filter(os.path.isfile, files), None)


def root_of(script: Path, module: str) -> Path:
    """The folder in which the module was found."""
    return script.parents[module.count(".") + (script.name == "__main__.py" and not module.endswith("__main__"))]


def _program(script: Optional[Path], root: Path) -> Dict[Path, ast.AST]:
    """The nearest files first. One that cannot be parsed is left to Python to complain of."""
    trees: Dict[Path, ast.AST] = {}
    pending = [] if script is None else [script]
    for path in pending:
        pieces = pieces_of(path, lambda complaint: None)
        trees[path] = pieces[0].tree if pieces else ast.parse("")
        for imported in _imported(trees[path], path, root):
            if imported not in pending and len(pending) < MAX_FILES:
                pending.append(imported)
    return trees


def _imported(tree: ast.AST, path: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            start = Path(os.path.normpath(os.path.join(path, *[os.pardir] * level))) if level else root
            for alias in node.names:
                yield from _files_along(start, [word for word in f"{module}.{alias.name}".split(".") if word])


def _files_along(folder: Path, words: List[str]) -> Iterator[Path]:
    for word in words:
        folder = folder / word
        yield from filter(os.path.isfile, (Path(f"{folder}.py"), folder / "__init__.py"))


def _signs(path: Path, tree: ast.AST) -> Dict[_Sign, str]:
    signs: Dict[_Sign, str] = {}
    for word in filter(_SIGNS.__contains__, map(_word, ast.walk(tree))):
        signs.setdefault(_SIGNS[word], f"{path.name} uses {word}")
    return signs


def _word(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return node.attr if node.attr not in _ONLY_AFTER_TF or getattr(node.value, "id", "") == "tf" else ""
    word = node.name if isinstance(node, ast.alias) else node.arg if isinstance(node, ast.keyword) else None
    return "" if word is None or word in _ONLY_AFTER_TF else word.rpartition(".")[2]
