"""The course of training: history.jsonl, TensorBoard scalars and the loss curve."""

import json
import logging
import os
import time
from typing import Any, Dict, List, Mapping

from pipestages.base.filesystem.files import atomic_write
from pipestages.base.filesystem.paths import AnyPath
from pipestages.base.filesystem.remote import RemotePath
from pipestages.base.optional import new_figure
from pipestages.run.storage.folder import strict_json
from pipestages.run.storage.saving import writing
from pipestages.tfcompat import tf

HISTORY = "history.jsonl"
LOSS_CURVE = "loss.png"
_UPLOAD_SECONDS = 30  # a store takes the whole file again at each flush

_logger = logging.getLogger(__name__)


def read_history(folder: AnyPath) -> List[Dict[str, Any]]:
    """The logged steps, without a line that a kill or a full disk has cut short."""
    try:
        lines = (folder / HISTORY).read_bytes().splitlines()
    except FileNotFoundError:
        return []
    rows = []
    for line in lines:
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(row)
    return rows


def steps_per_scalars(config: Mapping[str, Any]) -> int:
    """Steps between TensorBoard scalars; 0 if there are to be none."""
    wanted = config["steps_per_tensorboard"]
    return config["steps_per_logs"] if wanted is None else max(wanted, 0)


class _Pace:
    """When to flush a growing file. Locally at once, so that after a kill it tells how many steps were lost."""

    def __init__(self, folder: AnyPath) -> None:
        self._seconds = _UPLOAD_SECONDS if isinstance(folder, RemotePath) else 0
        self._next = time.monotonic()

    def is_due(self) -> bool:
        due = time.monotonic() >= self._next
        if due:
            self._next = time.monotonic() + self._seconds
        return due


class History:
    """Appends to history.jsonl from step `start` on. What an earlier run logged beyond that step is dropped."""

    def __init__(self, folder: AnyPath, start: int) -> None:
        rows = read_history(folder)
        if rows and rows[-1]["step"] > start:
            lost = "The last run reached step %d, but nothing after step %d was kept. Those steps are done again."
            _logger.warning(lost, rows[-1]["step"], start)
        with atomic_write(folder / HISTORY) as file:
            file.writelines(json.dumps(row) + "\n" for row in rows if row["step"] <= start)
        self._path, self._pace = folder / HISTORY, _Pace(folder)
        self._lines: List[bytes] = []

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        self._lines.append(json.dumps({"step": step, **strict_json(metrics)}).encode() + b"\n")
        if self._pace.is_due():
            self.flush()

    def flush(self) -> None:
        lines, self._lines = self._lines, []
        if lines:
            with self._path.open("ab") as file:
                file.writelines(lines)

    close = flush


class Scalars:
    """A TensorBoard event file. TensorFlow's own writer would add a thread, which hides a full disk."""

    def __init__(self, folder: AnyPath, start: int) -> None:
        self._pace = _Pace(folder)
        with writing():
            self._writer = tf.io.TFRecordWriter(str(folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"))
        self._write(file_version="brain.Event:2")
        # Tells TensorBoard to forget the steps that are about to be repeated.
        self._write(step=start + 1, session_log=tf.SessionLog(status=tf.SessionLog.START))

    def add(self, step: int, metrics: Mapping[str, float], prefix: str = "") -> None:
        values = [tf.Summary.Value(tag=prefix + name, simple_value=value) for name, value in metrics.items()]
        self._write(step=step, summary=tf.Summary(value=values))

    def close(self) -> None:
        with writing():
            self._writer.close()

    def _write(self, **fields: Any) -> None:
        with writing():
            self._writer.write(tf.Event(wall_time=time.time(), **fields).SerializeToString())
            if self._pace.is_due():
                self._writer.flush()


def draw_loss_curve(folder: AnyPath) -> None:
    """Draws the training loss of the whole run, if matplotlib is installed."""
    points = [(row["step"], row["loss"]) for row in read_history(folder) if row.get("loss") is not None]
    figure = new_figure(LOSS_CURVE, figsize=(7, 4), dpi=120)
    if figure is None or not points:
        return
    axes = figure.subplots()
    axes.plot(*zip(*points), linewidth=1, marker="." if len(points) < 50 else None)
    axes.set(xlabel="step", ylabel="training loss")
    axes.grid(alpha=0.3)
    with atomic_write(folder / LOSS_CURVE, "wb") as file:
        figure.savefig(file, format="png")
