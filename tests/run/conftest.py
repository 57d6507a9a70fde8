import json

import numpy as np
import pytest

from pipestages.cli.main import main
from pipestages.run.storage.reading import read_weights


class Workspace:
    """A folder that holds toy.yml, in which commands run. Keywords become --set arguments."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "toy.yml").write_text("model: tests.run.toy:Toy\nvalidation: no\n")

    def arguments(self, command, *flags, output="out", **settings):
        overrides = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
        return [command, str(self.folder / "toy.yml"), "--output", str(self.folder / output), *flags, *overrides]

    def run(self, command, *flags, **settings):
        return main(self.arguments(command, *flags, **settings))

    def results(self, output="out"):
        return json.loads((self.folder / output / "results.json").read_text())

    def weights(self, output="out"):
        return read_weights(str(self.folder / output))

    def checkpoints(self, output="out"):
        return sorted(path.name for path in (self.folder / output).glob("ckpt-*"))


@pytest.fixture
def workspace(tmp_path, monkeypatch, no_loss_curve):
    monkeypatch.chdir(tmp_path)
    return Workspace(tmp_path)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """An undisturbed run of six steps, with a checkpoint after three. Tests copy it before they change it."""
    workspace = Workspace(tmp_path_factory.mktemp("trained"))
    assert workspace.run("train", steps_per_ckpts=3, validation=True) == 0
    return workspace


def assert_same_weights(actual, expected, tolerance=0):
    assert sorted(actual) == sorted(expected)
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=tolerance, atol=tolerance, err_msg=name)
