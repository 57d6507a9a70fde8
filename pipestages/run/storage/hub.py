"""Models in the Hugging Face layout: find one by folder or by name, read it, write it. Imports no TensorFlow."""

import contextlib
import functools
import json
import re
from pathlib import Path
from typing import Any, Dict, List, Mapping, Optional

import numpy as np

from pipestages.base import values
from pipestages.base.filesystem.files import atomic_write, open_bytes, read_text
from pipestages.base.filesystem.paths import AnyPath, as_path
from pipestages.base.optional import require
from pipestages.config.keys import Key
from pipestages.errors import UserError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
COMMITS = Key(
    "hub_commits",
    values.mapping_of(values.text, values.text),
    commands_only=True,
    doc="The commit of each Hugging Face model that the config names; unset, a run records those that it gets.",
)
_INDEX_SUFFIX = ".index.json"
_MAX_JSON_BYTES = 1 << 28
_FIRST_FILES = (CONFIG, "tokenizer.json", "vocab.txt")  # Every model or tokenizer has one of these.
_MODEL_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_DTYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U8": "u1", "BOOL": "?",
}  # fmt: skip


def is_model(source: str) -> bool:
    """Whether `source` is a folder in the Hugging Face layout, or a model's name."""
    return _is_name(source) or (as_path(source) / CONFIG).is_file()


def commits(config: Mapping[str, Any], key: str) -> Optional[Dict[str, str]]:
    """The value of `hub_commits`, with the present commit of the model that `key` names, if it had none."""
    known, source = config.get(COMMITS.name), config[key]
    if not source or source in (known or {}) or not _is_name(source):
        return known
    file = next(filter(None, (find_file(source, name) for name in _FIRST_FILES)), None)
    return known if file is None else {**(known or {}), source: file.parent.name}  # The cache is laid out by commit.


def kept_commits(config: Any, saved: Mapping[str, Any]) -> Dict[str, Any]:
    """For `Model.kept_settings`: a saved run stays with the commits that it began with."""
    if COMMITS.name in config.given or not saved.get(COMMITS.name):
        return {}
    return {COMMITS.name: saved[COMMITS.name]}


def pinned(config: Mapping[str, Any], key: str) -> str:
    """The source that `key` gives. A name gets the run's commit, so that all its files are of one revision."""
    source = config[key]
    commit = (config.get(COMMITS.name) or {}).get(source)
    return f"{source.partition('@')[0]}@{commit}" if commit and _is_name(source) else source


def find_file(source: str, name: str) -> Optional[AnyPath]:
    """The file `name` of a model, or None if it has none. A named model's file is downloaded once and cached."""
    folder = as_path(source)
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if not _is_name(source):
        raise UserError(f"{source} is neither a folder nor a Hugging Face model name such as owner/model@revision.")
    model, _, revision = source.partition("@")
    return (_download_once if _COMMIT.fullmatch(revision) else _download)(model, revision or None, name)


def read_json(source: str, name: str = CONFIG) -> Optional[Dict[str, Any]]:
    """A model's JSON file, or None if it has none."""
    path = find_file(source, name)
    return None if path is None else read_object(path)


def read_object(path: AnyPath) -> Dict[str, Any]:
    try:
        content = json.loads(read_text(path, _MAX_JSON_BYTES))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def read_config(source: str) -> Dict[str, Any]:
    """A model's config.json. Refuses a model that is more than its class and its weights."""
    config = read_json(source)
    if config is None:
        raise UserError(f"{source} is neither a folder with a {CONFIG} nor a Hugging Face model's name and revision.")
    require_values(f"{CONFIG} of {source}", config, {"auto_map": None, "quantization_config": None})
    return config


def require_values(origin: str, settings: Mapping[str, Any], supported: Mapping[str, Any]) -> None:
    """Refuses settings that differ from the only values that are supported. None stands for any empty value."""
    for name, value in supported.items():
        found = settings.get(name)
        with contextlib.suppress(ValueError):
            found = values.boolean(found) if isinstance(value, bool) else found
        if found not in (None, value) and (found or value is not None):
            only = "only a model without it" if value is None else f"only {value!r}"
            raise UserError(f"{origin} has the {name} {found!r:.80}; {only} can be loaded.")


def label_names(config: Mapping[str, Any], count: int) -> Optional[List[str]]:
    """A classifier's names for its logits, in order, if its config names that many."""
    labels = config.get("id2label")
    if not isinstance(labels, dict) or set(labels) != set(map(str, range(count))):
        return None
    return [str(labels[str(number)]) for number in range(count)]


def read_weights(source: str) -> Dict[str, np.ndarray]:
    """Every tensor of a model, by name. bfloat16, which NumPy lacks, is widened to float32."""
    if find_file(source, "adapter_config.json"):
        raise UserError(f"{source} has an adapter_config.json. Merge the adapter into the weights, and save the model.")
    return {name: tensor for path in _weight_files(source) for name, tensor in _read_safetensors(path).items()}


def write_model(folder: AnyPath, config: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> None:
    """Writes config.json and model.safetensors. The config comes last: it is what marks a folder as a model."""
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    content = _library("safetensors.numpy").save(contiguous, metadata={"format": "pt"})
    folder.mkdir(parents=True, exist_ok=True)
    with atomic_write(folder / WEIGHTS, "wb") as file:
        file.write(content)
    with atomic_write(folder / CONFIG, "w") as file:
        json.dump(config, file, indent=2, sort_keys=True)


def _is_name(source: str) -> bool:
    """Whether `source` is no local path, and is spelt `owner/model` or `owner/model@revision`.

    `runs/model.ckpt-9` is spelt like a name too, so anything that starts with an existing folder counts as a path.
    """
    if ".ckpt" in source or not _MODEL_NAME.fullmatch(source):
        return False
    return not any(Path(candidate).exists() for candidate in (source, source + ".index", source.split("/")[0]))


def _download(model: str, revision: Optional[str], name: str) -> Optional[Path]:
    client = _library("huggingface_hub")
    try:
        return Path(client.hf_hub_download(model, name, revision=revision))
    except Exception as error:  # The client lets its HTTP library's own exceptions through.
        if _is_absent(error, model, revision, name):
            return None
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            f"{model} is not a local path, and {name} of a Hugging Face model of that name could not be fetched"
            f"{' at the revision ' + revision if revision else ''}: {reason}"
        ) from error


_download_once = functools.lru_cache(maxsize=None)(_download)  # A commit never changes.


def _is_absent(error: Exception, model: str, revision: Optional[str], name: str) -> bool:
    """Whether a download failed because the model has no such file, and not for want of a connection."""
    errors = _library("huggingface_hub.errors")
    if not isinstance(error, errors.LocalEntryNotFoundError):
        return isinstance(error, errors.EntryNotFoundError)
    # The client takes a mirror's bare 404 for a lost connection. Offline, its cache remembers absent files.
    status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
    cached = _library("huggingface_hub").try_to_load_from_cache(model, name, revision=revision)
    return status == 404 or cached is not None


def _weight_files(source: str) -> List[AnyPath]:
    named = (read_json(source) or {}).get("transformers_weights")
    if named is not None:
        return _files_behind(source, _own_file(source, str(named), f"transformers_weights in {CONFIG}"))
    path = find_file(source, WEIGHTS) or find_file(source, WEIGHTS + _INDEX_SUFFIX)
    if path is None:
        raise UserError(
            f"{source} has no {WEIGHTS}. Pickled weights (pytorch_model.bin) can run code and are never read; "
            "save the model again with save_pretrained() of a current transformers."
        )
    return _files_behind(source, path)


def _files_behind(source: str, path: AnyPath) -> List[AnyPath]:
    """A file of weights itself, or the shards of an index."""
    if not path.name.endswith(_INDEX_SUFFIX):
        return [path]
    shards = read_object(path).get("weight_map")
    if not isinstance(shards, dict):
        raise UserError(f"{path} has no weight_map.")
    return [_own_file(source, shard, path.name) for shard in sorted(set(map(str, shards.values())))]


def _own_file(source: str, name: str, named_by: str) -> AnyPath:
    path = find_file(source, name) if Path(name).name == name else None
    if path is None:
        raise UserError(f"{named_by} of {source} names {name}, which is not one of the model's files.")
    return path


def _read_safetensors(path: AnyPath) -> Dict[str, np.ndarray]:
    safetensors = _library("safetensors")
    try:
        with open_bytes(path) as file:
            entries = safetensors.deserialize(file.read())
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is truncated or is not a safetensors file: {error}") from error
    tensors = {}
    for name, entry in sorted(entries, key=lambda pair: pair[0]):
        if entry["dtype"] not in _DTYPES:
            raise UserError(f"{path}: {name} has the type {entry['dtype']}; only {', '.join(_DTYPES)} can be read.")
        numbers = np.frombuffer(entry["data"], _DTYPES[entry["dtype"]])
        if entry["dtype"] == "BF16":  # The upper half of a float32.
            numbers = (numbers.astype(np.uint32) << 16).view(np.float32)
        tensors[name] = numbers.reshape(entry["shape"])
    return tensors


def _library(name: str) -> Any:
    return require(name, "huggingface_hub safetensors (on Python 3.9 or later)")
