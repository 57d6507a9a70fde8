"""Models in the Hugging Face layout: find one by folder or by name, read it, write it. Imports no TensorFlow."""

import json
import re
from pathlib import Path
from typing import Any, Dict, List, Mapping, Optional

import numpy as np

from pipestages.base.files import atomic_write, read_text
from pipestages.base.optional import require
from pipestages.errors import UserError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_MODEL_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_DTYPES = {
    "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2",
    "I64": "<i8", "I32": "<i4", "I16": "<i2", "I8": "i1", "U8": "u1", "BOOL": "?",
}  # fmt: skip


def is_model(source: str) -> bool:
    """Whether `source` is a folder in the Hugging Face layout, or is no local path and is spelt like a model name.

    `runs/model.ckpt-9` is spelt like a name too, so anything that starts with an existing folder counts as a path.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        return (path / CONFIG).is_file()
    is_local = any(Path(candidate).exists() for candidate in (source, source + ".index", source.split("/")[0]))
    return not is_local and ".ckpt" not in source and bool(_MODEL_NAME.fullmatch(source))


def find_file(source: str, name: str) -> Optional[Path]:
    """The file `name` of a model, or None if it has none. A named model's file is downloaded once and cached."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder / name if (folder / name).is_file() else None
    if not is_model(source):
        raise UserError(f"{source} is neither a folder nor a Hugging Face model name such as owner/model.")
    hub = _library("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(source, name))
    except Exception as error:  # The client lets its HTTP library's own exceptions through.
        if _is_absent(error, source, name):
            return None
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            f"{source} is not a local path, and {name} of a Hugging Face model of that name could not be fetched: "
            f"{reason}"
        ) from error


def read_json(source: str, name: str = CONFIG) -> Optional[Dict[str, Any]]:
    """A model's JSON file, or None if it has none."""
    path = find_file(source, name)
    if path is None:
        return None
    try:
        content = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def read_config(source: str) -> Dict[str, Any]:
    """A model's config.json."""
    config = read_json(source)
    if config is None:
        raise UserError(f"{source} is neither a folder with a {CONFIG} nor the name of a Hugging Face model.")
    return config


def read_weights(source: str) -> Dict[str, np.ndarray]:
    """Every tensor of a model, by name. bfloat16, which NumPy lacks, is widened to float32."""
    return {name: tensor for path in _weight_files(source) for name, tensor in _read_safetensors(path).items()}


def write_model(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, np.ndarray]) -> None:
    """Writes config.json and model.safetensors. The config comes last: it is what marks a folder as a model."""
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    content = _library("safetensors.numpy").save(contiguous, metadata={"format": "pt"})
    folder.mkdir(parents=True, exist_ok=True)
    with atomic_write(folder / WEIGHTS, "wb") as file:
        file.write(content)
    with atomic_write(folder / CONFIG, "w") as file:
        json.dump(config, file, indent=2, sort_keys=True)


def _is_absent(error: Exception, source: str, name: str) -> bool:
    """Whether a download failed because the model has no such file, and not for want of a connection."""
    errors = _library("huggingface_hub.errors")
    if not isinstance(error, errors.LocalEntryNotFoundError):
        return isinstance(error, errors.EntryNotFoundError)
    # The client takes a mirror's bare 404 for a lost connection. Offline, its cache remembers absent files.
    status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
    return status == 404 or _library("huggingface_hub").try_to_load_from_cache(source, name) is not None


def _weight_files(source: str) -> List[Path]:
    single = find_file(source, WEIGHTS)
    if single is not None:
        return [single]
    index = read_json(source, _SHARD_INDEX)
    if index is None or not isinstance(index.get("weight_map"), dict):
        raise UserError(
            f"{source} has no {WEIGHTS}. Pickled weights (pytorch_model.bin) can run code and are never read; "
            "save the model again with save_pretrained() of a current transformers."
        )
    paths = []
    for shard in sorted(set(map(str, index["weight_map"].values()))):
        path = find_file(source, shard) if Path(shard).name == shard else None
        if path is None:
            raise UserError(f"{_SHARD_INDEX} of {source} names {shard}, which is not one of the model's files.")
        paths.append(path)
    return paths


def _read_safetensors(path: Path) -> Dict[str, np.ndarray]:
    safetensors = _library("safetensors")
    try:
        entries = safetensors.deserialize(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is truncated or is not a safetensors file: {error}") from error
    tensors = {}
    for name, entry in sorted(entries, key=lambda pair: pair[0]):
        if entry["dtype"] not in _DTYPES:
            raise UserError(f"{path}: {name} has the type {entry['dtype']}; only {', '.join(_DTYPES)} can be read.")
        values = np.frombuffer(entry["data"], _DTYPES[entry["dtype"]])
        if entry["dtype"] == "BF16":  # The upper half of a float32.
            values = (values.astype(np.uint32) << 16).view(np.float32)
        tensors[name] = values.reshape(entry["shape"])
    return tensors


def _library(name: str) -> Any:
    return require(name, "huggingface_hub safetensors (on Python 3.9 or later)")
