import csv
import json
from pathlib import Path

import pytest

from pipestages.cli.bench import checks, command, processes
from pipestages.cli.bench.files.entries import read_runs
from pipestages.cli.main import main
from pipestages.config.reader import parse_override

ROOT = Path(__file__).resolve().parents[3]
PAPER = "defaults: {set: {model: 'tests.cli.bench.models:Paper'}}\n"


class Desk:
    """The working folder, with a benchmark file in it."""

    def __init__(self, folder):
        self.folder, self.file = folder, folder / "b.yml"

    def write(self, text, head=PAPER):
        self.file.write_text(head + text, encoding="utf-8")
        return self

    def runs(self, *overrides, **timing):
        return check_file(self.file, *overrides, **timing)

    def bench(self, *flags, output="out"):
        return main(["bench", str(self.file), *(("--output", output) if output else ()), *flags])

    def results(self, output="out"):
        return json.loads((self.folder / output / "results.json").read_text())

    def records(self, output="out"):
        return {record["name"]: record for record in self.results(output)["runs"]}

    def rows(self, output="out"):
        with open(self.folder / output / "results.csv", newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def visits(self):
        """The width and process of each measurement by the scripted worker."""
        return [tuple(map(int, line.split())) for line in (self.folder / "visits").read_text().splitlines()]


def check_file(path, *overrides, **timing):
    return {run.name: run for run in checks.check(read_runs(path), list(map(parse_override, overrides)), timing)}


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(command, "draw_chart", lambda *arguments: None)  # slow, and tested by itself
    return Desk(tmp_path)


@pytest.fixture
def scripted(desk, monkeypatch):
    monkeypatch.setattr(processes, "_WORKER", "tests.cli.bench.scripted_worker")
    return desk
