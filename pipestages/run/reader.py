"""YAML and JSON files, and `--set` arguments, as raw settings. The types of the keys are applied later."""

import json
import os
from pathlib import Path
from typing import Any, Dict, Iterable, List, Optional, Tuple

import yaml

from pipestages.errors import UserError, suggest
from pipestages.files import bundled_configs, read_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_VALUES = 100_000

_SUFFIXES = (".yml", ".yaml", ".json")
_MERGE = "tag:yaml.org,2002:merge"
_NULL = "tag:yaml.org,2002:null"


def find_config(source: str) -> Path:
    """The file that `source` names, or else the bundled config of that name."""
    if os.path.exists(source) and not os.path.isdir(source):
        return Path(source)
    bundled = {path.stem: path for path in sorted(bundled_configs().glob("*")) if path.suffix in _SUFFIXES}
    if source.lower() in bundled:
        return bundled[source.lower()]
    raise UserError(
        f"{source} is neither a file nor a bundled config ({', '.join(bundled)}).{suggest(source, bundled)}"
    )


def read_mapping(path: Path) -> Dict[str, Any]:
    """The mapping in a JSON or YAML file. YAML scalars other than null are left as text."""
    text = read_text(path, MAX_BYTES)
    # JSON may be indented with tabs, which YAML forbids.
    content = _parse(text, str(path), as_json=path.suffix.lower() == ".json")
    if not isinstance(content, dict) or not content:
        raise UserError(f"{path} holds no settings. It should be a mapping of keys to values.")
    return {str(key): value for key, value in content.items()}


def read_settings(path: Path, entry: Optional[str] = None) -> Dict[str, Any]:
    """The settings of a flat file, or of one entry in a file of named entries."""
    content = read_mapping(path)
    entries = [name for name, value in content.items() if isinstance(value, dict)]
    if entry is not None:
        if entry not in entries:
            known = f"Its entries are {', '.join(entries)}." if entries else "It is a single config: leave out --name."
            raise UserError(f"{path} has no entry {entry!r}. {known}{suggest(entry, entries)}")
        return content[entry]
    if len(entries) < len(content):
        return content
    if len(entries) > 1:
        raise UserError(f"{path} has several entries. Choose one with --name: {', '.join(entries)}.")
    return content[entries[0]]


def parse_override(argument: str) -> Dict[str, Any]:
    """`KEY=VALUE` as a setting. A value in brackets or quotes is YAML; any other is taken as it stands."""
    name, equals, text = (part.strip() for part in argument.partition("="))
    if not name or not equals:
        raise UserError(f"--set takes KEY=VALUE, not {argument!r}.")
    if text.startswith(("[", "{", "'", '"')) or text.lower() == "null":
        return {name: _parse(text, f"--set {name}", as_json=False)}
    return {name: text}


class _Loader(yaml.SafeLoader):
    """Guesses no types: YAML's own rules would read `010` as 8, `16.10` as 16.1 and `1e-4` as text."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag in (_MERGE, _NULL)]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def _parse(text: str, where: str, as_json: bool) -> Any:
    try:
        return _parse_json(text) if as_json else _parse_yaml(text)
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


def _parse_yaml(text: str) -> Any:
    loader = _Loader(text.replace(":\N{NO-BREAK SPACE}", ": "))  # as copied from a web page
    root = loader.get_single_node()
    if root is None:
        return None
    # Before construction, since merging aliases can take time and memory exponential in the file's size.
    for node in _check_extent(root):
        if isinstance(node, yaml.MappingNode):
            _join_merges(node)
            _without_conflicts((key.value, item.value) for key, item in node.value if isinstance(key, yaml.ScalarNode))
    return loader.construct_document(root)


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
