"""Training steps of the bundled configs, timed against each other in one process."""

import argparse
from typing import Any, Mapping

import pipestages as ps
from pipestages.run import Mode
from pipestages.run.job import load_job
from pipestages.run.runner import Runner, fresh_graph
from pipestages.tfcompat import tf


class Training:
    """A call makes one step of a bundled config, on generated data."""

    def __init__(self, config: str, settings: Mapping[str, Any]) -> None:
        model = load_job(config, overrides=[{"generated_data": True, **settings}]).model
        with fresh_graph(model.config):
            self.runner = Runner(model, Mode.TRAIN)
            self.runner.build(model.train_data(0))
            self.session = ps.Session()
            self.session.run([tf.global_variables_initializer(), self.runner.initializer])
        self()

    def __call__(self) -> None:
        self.runner.call(self.session, 1e-4)


def timing_parser(name: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--rounds", type=int, default=5, help="each gives every contender a turn")
    parser.add_argument("--seconds", type=float, default=0.2, help="the least length of a turn")
    return parser
