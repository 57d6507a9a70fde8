"""Which checkpoint a command starts from, and whether the config agrees with it."""

import json
import logging
import os
from pathlib import Path
from typing import Any, Dict, Mapping, Optional

from pipestages.errors import UserError
from pipestages.run.checkpoints import RECORD, Checkpoint, Checkpoints, read_checkpoint
from pipestages.run.config import Config
from pipestages.run.job import Job
from pipestages.run.keys import Role

_logger = logging.getLogger(__name__)


def checkpoint_to_resume(job: Job) -> Optional[Checkpoint]:
    """Where training goes on from; None starts it afresh."""
    checkpoint = _find(job)
    differences = _differences(job.model.config, checkpoint) if checkpoint else {}
    if checkpoint and differences:
        raise UserError(
            f"The config contradicts the run saved in {checkpoint.folder.parent}: {'; '.join(differences.values())}. "
            "Change these back to resume it, or choose another --output to start a new run."
        )
    return checkpoint


def checkpoint_to_use(job: Job) -> Optional[Checkpoint]:
    """The trained weights for eval, predict and export; None means those that a new run would start from."""
    config, checkpoint = job.model.config, _find(job)
    if checkpoint is None:
        if not (config["init_checkpoint"] or config["generated_data"]):
            raise UserError(
                f"There are no weights in {job.output}. Train first, give a trained run as --output, "
                "or set init_checkpoint."
            )
        if not config["init_checkpoint"]:
            _logger.warning("There are no weights in %s, so random ones are used.", job.output)
        return None
    differences = _differences(config, checkpoint)
    if "init_checkpoint" in differences and config["init_checkpoint"]:
        raise UserError(
            f"There are two sets of weights: init_checkpoint, and the run saved in {checkpoint.folder.parent}, which "
            "did not start from it. Unset init_checkpoint, or choose another --output."
        )
    if differences:
        _logger.warning("These weights were trained with another config: %s.", "; ".join(differences.values()))
    _logger.info("Using the weights in %s.", checkpoint.folder)
    return checkpoint


def checkpoint_in(folder: Path) -> Optional[Checkpoint]:
    """The checkpoint that `folder` is, or else the newest good one in it."""
    return read_checkpoint(folder) if (folder / RECORD).is_file() else Checkpoints(folder).newest()


def saved_config(source: str) -> Optional[Mapping[str, Any]]:
    """The config of the run that wrote `source`: an output folder, a checkpoint or a file in one. None if not ours."""
    path = Path(source)
    if path.is_dir():
        checkpoint = checkpoint_in(path)
    else:
        checkpoint = read_checkpoint(path.parent) if (path.parent / RECORD).is_file() else None
    return checkpoint.config if checkpoint else None


def _find(job: Job) -> Optional[Checkpoint]:
    # The run's own folder comes first, so that the same command carries on after an interruption.
    checkpoint, restore_dir = Checkpoints(job.output).newest(), job.model.config["restore_dir"]
    if not restore_dir:
        return checkpoint
    if checkpoint:
        origins = (job.output, checkpoint.folder, checkpoint.config.get("restore_dir"))
        if os.path.realpath(restore_dir) not in [os.path.realpath(origin) for origin in origins if origin]:
            raise UserError(
                f"There are two sets of weights: restore_dir, which is {restore_dir}, and {checkpoint.folder}, which "
                "was not restored from it. Unset restore_dir, or choose another --output."
            )
        return checkpoint
    checkpoint = checkpoint_in(Path(restore_dir))
    if checkpoint is None:
        raise UserError(
            f"restore_dir is {restore_dir}, which holds no good pipestages checkpoint. "
            "To start from another program's weights, set init_checkpoint instead."
        )
    return checkpoint


def _differences(config: Config, checkpoint: Checkpoint) -> Dict[str, str]:
    """A phrase for each key that bears on the weights and has changed. Keys newer than the checkpoint are let by."""
    now, saved = json.loads(json.dumps(dict(config))), checkpoint.config
    return {
        name: f"{name} was {json.dumps(saved[name])} and is now {json.dumps(now[name])}"
        for name in config.names(Role.RESULT)
        if name in saved and saved[name] != now[name]
    }
