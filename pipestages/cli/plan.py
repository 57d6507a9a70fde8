"""`pipestages plan`: the resolved config and its stages."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping, Optional, Sequence

import yaml

from pipestages.config.keys import left_to_planner
from pipestages.errors import UserError
from pipestages.run.model import Mode, Model
from pipestages.run.reports import allocation, describe
from pipestages.run.runner import Runner, fresh_graph
from pipestages.run.storage import folder

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Costing:
    """Further columns of the allocation table, the text under it, and further entries of plan.json."""

    columns: Mapping[str, Sequence[str]]
    text: str
    content: Mapping[str, Any]


def plan(model: Model, output: Optional[Path] = None, costing: Optional[Costing] = None) -> None:
    """Shows the resolved config and the stages, and with an `output` folder writes them to plan.json."""
    with fresh_graph(model.config):
        runner = Runner(model, Mode.TRAIN)
        description = describe(runner, costing.columns if costing else None)
    settings = {name: value for name, value in model.config.items() if value is not None}
    settings = {name: value for name, value in settings.items() if name not in left_to_planner(model.config)}
    steps: Optional[int] = None
    try:
        steps = model.train_steps()
        length = f"{steps:,} steps"
    except UserError as error:
        length = f"The number of steps is not known yet. {error}"
    _logger.info("%s", yaml.safe_dump(settings, default_flow_style=None, sort_keys=False, width=100))
    _logger.info("%s\n%s", description, length)
    if costing:
        _logger.info("%s", costing.text)
    if output is not None:
        with folder.locked(output):
            content = {"steps": steps, "global_batch_size": runner.global_batch_size, "config": model.config}
            content.update(costing.content if costing else {})
            folder.write_json(output / "plan.json", {"stages": allocation(runner.program), **content})
