"""results.json, the same for every command and model."""

from typing import Any, Dict, Mapping, Optional

import pipestages
from pipestages.core.backends import choose_backend
from pipestages.run.job import Job
from pipestages.run.storage import folder
from pipestages.run.storage.checkpoints import Checkpoint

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


def earlier_report(job: Job, checkpoint: Optional[Checkpoint]) -> Dict[str, Any]:
    """The folder's results, if they are about these very weights. Other runs may have had as many steps."""
    results = folder.read_results(job.output)
    if checkpoint is None or (results.get("steps"), results.get("training")) != (checkpoint.step, checkpoint.training):
        return {}
    return results


def earlier_evaluation(job: Job, checkpoint: Checkpoint) -> Dict[str, float]:
    """The scores that these weights already have in the folder, which a command that evaluates nothing must keep."""
    results = earlier_report(job, checkpoint)
    return results.get("metrics", {}) if results.get("evaluated") else {}
