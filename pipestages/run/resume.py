"""Which checkpoint a command starts from, whether the config agrees with it, and the kernels that it keeps."""

import json
import logging
from dataclasses import replace
from typing import Any, Dict, Optional

from pipestages import cluster
from pipestages.base.filesystem.paths import as_path
from pipestages.config.checked import Config
from pipestages.config.keys import Role
from pipestages.core.backends import ENGINE, choose_backend
from pipestages.core.kernels import Kernels
from pipestages.engine import this_machine
from pipestages.errors import UserError
from pipestages.run.job import Job
from pipestages.run.runner import Runner
from pipestages.run.storage.checkpoints import Checkpoint, Checkpoints
from pipestages.run.storage.reading import checkpoint_in

_logger = logging.getLogger(__name__)


def checkpoint_to_resume(job: Job) -> Optional[Checkpoint]:
    """Where training goes on from; None starts it afresh."""
    checkpoint = _with_its_settings(job, _find(job))
    differences = _differences(job.model.config, checkpoint) if checkpoint else {}
    if checkpoint and differences:
        raise UserError(
            f"The config contradicts the run saved in {checkpoint.folder.parent}: {'; '.join(differences.values())}. "
            "Change these back to resume it, or choose another --output to start a new run."
        )
    return checkpoint


def checkpoint_to_use(job: Job) -> Optional[Checkpoint]:
    """The trained weights for eval, predict and export; None means those that a new run would start from."""
    checkpoint = _with_its_settings(job, _find(job))
    config = job.model.config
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
    _logger.info("Using the weights in %s.", checkpoint.folder)
    return checkpoint


def as_trained(job: Job, checkpoint: Optional[Checkpoint]) -> Job:
    """`job` with the checkpoint's value for each key that bears on its weights, and that the user has not set."""
    if checkpoint is None:
        return job
    config = job.model.config
    unset = _differences(config, checkpoint).keys() - config.given - {"init_checkpoint", "generated_data"}
    if unset:
        job = replace(job, model=type(job.model)(config.replace(**{name: checkpoint.config[name] for name in unset})))
        _with_its_settings(job, checkpoint)
        _logger.info("Keeping the run's own %s.", ", ".join(sorted(unset)))
    differences = _differences(job.model.config, checkpoint)
    if differences:
        _logger.warning("The config departs from that of training: %s.", "; ".join(differences.values()))
    return job


def _find(job: Job) -> Optional[Checkpoint]:
    # The run's own folder comes first, so that the same command carries on after an interruption.
    checkpoint, restore_dir = Checkpoints(job.output).newest(), job.model.config["restore_dir"]
    if not restore_dir:
        return checkpoint
    if checkpoint:
        origins = (job.output, checkpoint.folder, checkpoint.config.get("restore_dir"))
        if as_path(restore_dir).resolve() not in [as_path(origin).resolve() for origin in origins if origin]:
            raise UserError(
                f"There are two sets of weights: restore_dir, which is {restore_dir}, and {checkpoint.folder}, which "
                "was not restored from it. Unset restore_dir, or choose another --output."
            )
        return checkpoint
    checkpoint = checkpoint_in(as_path(restore_dir))
    if checkpoint is None:
        raise UserError(
            f"restore_dir is {restore_dir}, which holds no good pipestages checkpoint. "
            "To start from another program's weights, set init_checkpoint instead."
        )
    return checkpoint


def _with_its_settings(job: Job, checkpoint: Optional[Checkpoint]) -> Optional[Checkpoint]:
    """Gives the model the settings that the run in `checkpoint` keeps, and returns `checkpoint`."""
    model = job.model
    kept = model.kept_settings(checkpoint.config) if checkpoint else {}
    changed = [f"{name}={value}" for name, value in kept.items() if model.config[name] != value]
    if changed:
        _logger.info("The saved run keeps the settings that it began with: %s.", ", ".join(changed))
        model.config = model.config.replace(**kept)
    return checkpoint


def _differences(config: Config, checkpoint: Checkpoint) -> Dict[str, str]:
    """A phrase for each key that bears on the weights and has changed. Keys newer than the checkpoint are let by."""
    now, saved = json.loads(json.dumps(dict(config))), checkpoint.config
    return {
        name: f"{name} was {json.dumps(saved[name])} and is now {json.dumps(now[name])}"
        for name in config.names(Role.RESULT)
        if name in saved and saved[name] != now[name]
    }


def kernel_record(runner: Runner) -> Dict[str, Any]:
    """The runner's kernels, for a checkpoint. They decide the rounding, so a resumed run must keep them."""
    return {} if runner.kernels is None else {"kernels": str(runner.kernels), "machine": this_machine()}


def keep_kernels(runner: Runner, resumed: Optional[Checkpoint]) -> None:
    """Before `runner` is built, give it the kernels that `resumed` began with, unless the config names others."""
    if resumed is None or runner.config["kernels"] is not None or choose_backend() != ENGINE:
        return
    if resumed.training.get("machine", this_machine()) != this_machine():
        return _logger.info("The run began on another kind of machine, so its kernels are chosen anew.")
    # A record that names none is from before there was a choice: one micro-batch at a time, and the rest by rule.
    kernels = Kernels.parse(resumed.training.get("kernels", "in_flight=1"))
    kernels = replace(kernels, threads=None) if cluster.current() else kernels  # servers have their own
    kernels = replace(kernels, **Kernels.parse(runner.options.get("kernels") or {}).given())  # the model's, or a plan's
    runner.options["kernels"] = kernels if runner.options.get("jit") is None else replace(kernels, xla=None)
