"""results.json, the same for every command and model."""

from typing import Any, Mapping, Optional

import pipestages
from pipestages.backends import choose_backend
from pipestages.run import folder
from pipestages.run.checkpoints import Checkpoint
from pipestages.run.job import Job

_SPEED = ("samples_per_second", "compile_seconds", "timed_seconds")


def write_results(
    job: Job, command: str, checkpoint: Optional[Checkpoint], speed: Mapping[str, Any], **details: Any
) -> None:
    """Reports on a command that used the weights in `checkpoint`. `details` holds `metrics`, and may add to them."""
    training = checkpoint.training if checkpoint else {}
    results = {
        "command": command,
        "steps": checkpoint.step if checkpoint else 0,
        **{name: speed[name] for name in _SPEED},
        **details,
        "skipped_steps": training.get("skipped_steps", 0),
        "training": training,
        "backend": choose_backend(),
        "pipestages": pipestages.__version__,
        "config": job.model.config,
    }
    folder.write_json(job.output / folder.RESULTS, results)
