"""Choices that timing has made, a small file for each. Losing them costs only the time to make them again."""

import json
from pathlib import Path
from typing import Optional

from pipestages.base import machine
from pipestages.base.filesystem.files import atomic_write
from pipestages.base.notices import report_once
from pipestages.core.kernels import Kernels

FORMAT_VERSION = 1


def load(key: str) -> Optional[Kernels]:
    path = _path(key)
    try:
        saved = json.loads(path.read_text(encoding="utf-8")) if path else {}
        return Kernels.parse(saved["kernels"]) if saved["format_version"] == FORMAT_VERSION else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def save(key: str, kernels: Kernels) -> None:
    path = _path(key)
    if path is None:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            json.dump({"format_version": FORMAT_VERSION, "kernels": str(kernels)}, file)
    except OSError as error:
        report_once(
            f"Cannot write to {path.parent}: {error.strerror}. Kernels will be timed again in the next run. "
            f"Set {machine.CACHE_VARIABLE} to another folder."
        )


def _path(key: str) -> Optional[Path]:
    folder = machine.cache_folder()
    return None if folder is None else folder / "kernels" / f"{key}.json"
