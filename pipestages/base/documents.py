"""Users' YAML and JSON files, read safely and without guessing at types. Imports no TensorFlow."""

import collections
import contextlib
import json
from typing import Any, Counter, Dict, Iterable, Iterator, List, Tuple

import yaml

from pipestages.base.filesystem.files import read_text
from pipestages.base.filesystem.paths import AnyPath
from pipestages.errors import UserError

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_VALUES = 100_000

_MERGE = "tag:yaml.org,2002:merge"
_NULL = "tag:yaml.org,2002:null"


def read_mapping(path: AnyPath, keep_repeats: bool = False) -> Dict[str, Any]:
    """The mapping in a JSON or YAML file. YAML scalars other than null are left as text.

    A key given twice with different values is refused. With `keep_repeats`, one at the top of a YAML file becomes
    KEY#2, and so on.
    """
    text = read_text(path, MAX_BYTES)
    with _faults_explained(str(path)):
        # JSON may be indented with tabs, which YAML forbids.
        content = _parse_json(text) if path.suffix.lower() == ".json" else _parse_yaml(text, keep_repeats)
    if not isinstance(content, dict) or not content:
        raise UserError(f"{path} holds no settings. It should be a mapping of keys to values.")
    return {str(key): value for key, value in content.items()}


def parse_value(text: str, where: str) -> Any:
    """`text` as YAML. `where` begins the message for a fault."""
    with _faults_explained(where):
        return _parse_yaml(text)


def normal_spelling(name: Any) -> str:
    """The form in which keys are compared, so that letter case and hyphens do not matter."""
    return str(name).strip().lower().replace("-", "_")


class _Loader(yaml.SafeLoader):
    """Guesses no types: YAML's own rules would read `010` as 8, `16.10` as 16.1 and `1e-4` as text."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag in (_MERGE, _NULL)]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


@contextlib.contextmanager
def _faults_explained(where: str) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise UserError(f"{where}, line {error.lineno}: this is not valid JSON ({error.msg}).") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        detail = ", ".join(part for part in (error.context, error.problem) if part)
        raise UserError(f"{where}{line}: this is not valid YAML ({detail}).") from None
    except RecursionError:
        raise UserError(f"{where}: values are nested more than {MAX_DEPTH} deep.") from None
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # the last two: text under a wrong !!tag
        raise UserError(f"{where} cannot be read: {str(error).splitlines()[0]}.") from None


def _parse_json(text: str) -> Any:
    content = json.loads(text, object_pairs_hook=_without_conflicts)
    _check_extent(content)
    return content


def _parse_yaml(text: str, keep_repeats: bool = False) -> Any:
    loader = _Loader(text.replace(":\N{NO-BREAK SPACE}", ": "))  # as copied from a web page
    root = loader.get_single_node()
    if root is None:
        return None
    if keep_repeats and isinstance(root, yaml.MappingNode):
        _number_repeats(root)
    # Before construction, since merging aliases can take time and memory exponential in the file's size.
    for node in _check_extent(root):
        if isinstance(node, yaml.MappingNode):
            _join_merges(node)
            _without_conflicts((key.value, item.value) for key, item in node.value if isinstance(key, yaml.ScalarNode))
    return loader.construct_document(root)


def _number_repeats(node: yaml.MappingNode) -> None:
    uses: Counter[str] = collections.Counter()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            uses[key.value] += 1
            if uses[key.value] > 1:
                key.value += f"#{uses[key.value]}"


def _join_merges(node: yaml.MappingNode) -> None:
    """Makes several `<<` keys one, in which the later base wins. Some releases of PyYAML drop all but the last."""
    merges = [(key, base) for key, base in node.value if key.tag == _MERGE]
    if len(merges) > 1:
        bases = [base.value if isinstance(base, yaml.SequenceNode) else [base] for _, base in reversed(merges)]
        joined = yaml.SequenceNode(_Loader.DEFAULT_SEQUENCE_TAG, sum(bases, []), node.start_mark, node.end_mark)
        node.value = [(merges[0][0], joined), *(pair for pair in node.value if pair[0].tag != _MERGE)]


def _without_conflicts(pairs: Iterable[Tuple[str, Any]]) -> Dict[str, Any]:
    mapping: Dict[str, Any] = {}
    for key, value in pairs:
        if mapping.setdefault(key, value) is not value and mapping[key] != value:
            raise UserError(f"the key {key!r} is given twice. Keep one.")
    return mapping


def _check_extent(root: Any) -> List[Any]:
    """Everything under `root`, with aliases expanded, unless that is past the limits."""
    found, level = [], [root]
    for _ in range(MAX_DEPTH + 1):
        found += level
        parents, level = level, []
        for parent in parents:
            level += _children(parent)
            if len(found) + len(level) > MAX_VALUES:
                raise UserError(f"there are more than {MAX_VALUES:,} values, counting each use of an alias.")
    if level:
        raise RecursionError
    return found


def _children(parent: Any) -> Iterable[Any]:
    if isinstance(parent, yaml.MappingNode):
        return [node for pair in parent.value for node in pair]
    if isinstance(parent, yaml.SequenceNode):
        return parent.value
    if isinstance(parent, dict):
        return parent.values()
    return parent if isinstance(parent, list) else ()
