"""The dotted names that a program uses, with its imports and aliases spelled out.

    from tensorflow.python import ipu
    ops = ipu.pipelining_ops
    ops.pipeline(...)                      # tensorflow.python.ipu.pipelining_ops.pipeline

Python's scopes are followed, but not the order of statements: a name stands for all that its scope assigns to it.
"""

import ast
import collections
from typing import DefaultDict, Dict, Iterator, List, NamedTuple, Optional, Sequence, Set, Tuple

from ipu_compat.sources import Piece

OBJECT = "<object>"  # begins the name of an attribute of something that no import leads to

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_SCOPES = (*_FUNCTIONS, ast.ClassDef, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MAX_ALIASES = 8  # in a chain of names that stand for one another
_MAX_MEANINGS = 64  # of one word. Along such a chain they multiply.


class Use(NamedTuple):
    """One mention. It `is_certain` unless the program also gives its first word another meaning."""

    name: str
    place: str
    line: int
    is_certain: bool = True


class _Scope:
    """What a module, a function or a class binds.

    Attributes:
        imported: for a word, the dotted names that imports give it.
        assigned: for a word, the expressions that are assigned to it. None is a value that is not known.
        starred: the modules that `import *` is used on.
    """

    def __init__(self, outer: Optional["_Scope"] = None, is_class: bool = False) -> None:
        self.is_class: bool = is_class
        self.outer: Optional[_Scope] = outer.outer if outer and outer.is_class else outer
        self.imported: DefaultDict[str, Set[str]] = collections.defaultdict(set)
        self.assigned: DefaultDict[str, List[Optional[ast.AST]]] = collections.defaultdict(list)
        self.starred: List[str] = []
        self.borrowed: Set[str] = set()
        self._meanings: Dict[str, Set[str]] = {}

    def meanings(self, node: Optional[ast.AST], depth: int = 0) -> Set[str]:
        """The dotted names that an expression may stand for. OBJECT is anything else."""
        base, words = _split(node)
        if isinstance(base, ast.Name):
            starts = self._meanings_of_word(base.id, depth)
        else:
            starts = {_imported_by_call(base) or OBJECT}
        return {".".join([start, *words]) for start in starts}

    def _meanings_of_word(self, word: str, depth: int) -> Set[str]:
        if self.outer and (word in self.borrowed or not (word in self.imported or word in self.assigned)):
            return self.outer._meanings_of_word(word, depth)
        if word not in self._meanings:
            imported, values = self.imported.get(word, set()), self.assigned.get(word, [])
            self._meanings[word] = imported or {OBJECT}  # what `x = x.y` finds on its right
            aliased = [self.meanings(value if depth < _MAX_ALIASES else None, depth + 1) for value in values]
            found = {OBJECT if name.startswith(OBJECT) else name for name in imported.union(*aliased)}
            found = set(sorted(found)[:_MAX_MEANINGS])
            self._meanings[word] = found or {OBJECT, *(f"{module}.{word}" for module in self.starred)}
        return self._meanings[word]

    def bind(self, node: ast.AST) -> None:
        """Note the words that one node gives a meaning."""
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for word, meaning, _ in _imports(node):
                self.starred.append(meaning) if word == "*" else self._owner(word).imported[word].add(meaning)
        elif isinstance(node, (ast.Global, ast.Nonlocal)):
            self.borrowed.update(node.names if self.outer else ())
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.ExceptHandler)):
            self.assign(node.name or "", None)
        elif isinstance(node, ast.arg):
            self.assign(node.arg, None)

    def assign(self, word: str, value: Optional[ast.AST]) -> None:
        # `except ImportError: popdist = None` leaves no doubt about what `popdist.init` is.
        if getattr(value, "value", ...) is not None:
            owner = self._owner(word)
            owner.assigned[word].append(value if owner is self else None)

    def _owner(self, word: str) -> "_Scope":
        return self.outer._owner(word) if self.outer and word in self.borrowed else self


def uses_in(pieces: Sequence[Piece]) -> Iterator[Use]:
    """The names in one script, or in the cells of one notebook."""
    top = _Scope()
    mentions = [(piece.place, *mention) for piece in pieces for mention in _mentions(piece.tree, top)]
    for place, node, scope in mentions:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            yield from (Use(name, place, node.lineno) for _, _, name in _imports(node))
        else:
            names = scope.meanings(node)
            is_certain = not any(name.startswith(OBJECT) for name in names)
            yield from (Use(name, place, getattr(node, "lineno", 1), is_certain) for name in sorted(names))


def _mentions(tree: ast.AST, top: _Scope) -> Iterator[Tuple[ast.AST, _Scope]]:
    """Fills in the scopes, and gives each import and each whole dotted name. Deep trees rule out recursion."""
    pending: List[Tuple[ast.AST, _Scope]] = [(tree, top)]
    values: Dict[ast.AST, Optional[ast.AST]] = {}
    while pending:
        node, scope = pending.pop()
        scope.bind(node)
        base, words = _split(node)
        if isinstance(node, (ast.Assign, ast.AnnAssign)):
            values.update(dict.fromkeys(node.targets if isinstance(node, ast.Assign) else [node.target], node.value))
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            scope.assign(node.id, values.get(node))
        elif words or isinstance(node, (ast.Name, ast.Import, ast.ImportFrom)) or _imported_by_call(node):
            yield node, scope
            pending += [(base, scope)] if words and base and not isinstance(base, ast.Name) else []
        else:
            pending += reversed(list(_children(node, scope)))


def _children(node: ast.AST, scope: _Scope) -> Iterator[Tuple[ast.AST, _Scope]]:
    inner = _Scope(scope, isinstance(node, ast.ClassDef)) if isinstance(node, _SCOPES) else scope
    outside = [*getattr(node, "decorator_list", ()), *getattr(node, "bases", ())]
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.arguments):  # defaults are evaluated outside the function
            parts = ast.iter_child_nodes(child)
            yield from ((part, inner if isinstance(part, ast.arg) else scope) for part in parts)
        else:
            yield child, scope if child in outside else inner


def _imports(node: ast.AST) -> Iterator[Tuple[str, str, str]]:
    """For each part of an import: the word that it binds, what that then means, and the name that it mentions."""
    for alias in getattr(node, "names", ()):
        if isinstance(node, ast.ImportFrom):
            module = OBJECT if node.level else str(node.module)
            name = module if alias.name == "*" else f"{module}.{alias.name}"
            yield alias.asname or alias.name, name, name
        else:
            first = alias.name.partition(".")[0]
            yield alias.asname or first, alias.name if alias.asname else first, alias.name


def _split(node: Optional[ast.AST]) -> Tuple[Optional[ast.AST], List[str]]:
    """`f().a.b` as the call and ["a", "b"]. `getattr(x, "a")` counts as `x.a`."""
    words: List[str] = []
    while True:
        if isinstance(node, ast.Attribute):
            word, node = node.attr, node.value
        elif isinstance(node, ast.Call) and _called(node) == "getattr" and len(node.args) == 2 and _text(node.args[1]):
            word, node = _text(node.args[1]), node.args[0]
        else:
            return node, words[::-1]
        words.append(word)


def _imported_by_call(node: Optional[ast.AST]) -> str:
    return _text(node.args[0]) if isinstance(node, ast.Call) and node.args and _called(node) == "import_module" else ""


def _called(call: ast.Call) -> str:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", "")


def _text(node: ast.AST) -> str:
    value = vars(node).get("value", vars(node).get("s"))  # the latter up to Python 3.7
    return value if isinstance(value, str) else ""
