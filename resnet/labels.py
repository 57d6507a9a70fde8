"""What `pipestages predict` says of each image."""

import json
import logging
from pathlib import Path
from typing import Any, Dict, List, Optional, Sequence

import numpy as np

from pipestages.base.filesystem.files import atomic_write
from pipestages.base.text import one_line, table

FORMAT_VERSION = 1
_CLASSES_KEPT = 5
_FILES_SHOWN = 20

_logger = logging.getLogger("pipestages.resnet")


def report(logits: np.ndarray, names: Sequence[str], files: Optional[Sequence[str]], folder: Path) -> Path:
    """Writes predictions.json. If the images came from files, it also shows the first few with their labels."""
    rows = []
    for index, (best, *others) in enumerate(_likeliest(row, names) for row in logits):
        origin: Dict[str, Any] = {"file": files[index]} if files else {"index": index}
        rows.append({**origin, **best, "runners_up": others})
    with atomic_write(folder / "predictions.json") as file:
        json.dump({"format_version": FORMAT_VERSION, "predictions": rows}, file, indent=2)
    if files:
        shown = [(one_line(r["file"]), one_line(r["label"]), f"{r['probability']:.1%}") for r in rows[:_FILES_SHOWN]]
        rest = f"\n... and {len(rows) - len(shown):,} more" if len(rows) > len(shown) else ""
        _logger.info("%s%s", table(("file", "label", "probability"), shown), rest)
    return folder / "predictions.json"


def _likeliest(logits: np.ndarray, names: Sequence[str]) -> List[Dict[str, Any]]:
    softmax = np.exp(logits.astype(np.float64) - logits.max())
    softmax /= softmax.sum()
    places = np.argsort(-logits, kind="stable")[:_CLASSES_KEPT]
    return [{"class": int(place), "label": names[place], "probability": softmax[place]} for place in places]
