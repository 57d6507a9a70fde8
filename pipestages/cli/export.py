"""`pipestages export`: the unpipelined prediction graph with its weights, as a SavedModel."""

import logging
from typing import Any, Optional

from pipestages.base.filesystem.files import move_folder
from pipestages.base.filesystem.paths import AnyPath, remove_folder
from pipestages.core.plain import call_stages
from pipestages.errors import UserError
from pipestages.run.job import Job
from pipestages.run.model import Arrays, Mode, Model
from pipestages.run.resume import as_trained, checkpoint_to_use
from pipestages.run.runner import fresh_graph, name_outputs
from pipestages.run.storage import folder
from pipestages.run.storage.checkpoints import Checkpoint
from pipestages.run.storage.saving import SAVED_MODEL_FILE, write_saved_model
from pipestages.run.weights import initialise, read_variables, variables_by_name
from pipestages.tfcompat import nest, tf

SAVED_MODEL = "saved_model"

_logger = logging.getLogger(__name__)


def export(job: Job) -> None:
    """Writes the SavedModel, and the weights in any other layout that the model offers."""
    checkpoint = checkpoint_to_use(job)
    job = as_trained(job, checkpoint)
    target, scratch = job.output / SAVED_MODEL, job.output / f".{SAVED_MODEL}-partial"
    with folder.claimed(job.output, SAVED_MODEL):
        remove_folder(scratch)
        try:
            weights = _export_to(job.model, checkpoint, scratch / "new")
        except BaseException:
            remove_folder(scratch)
            raise
        if target.exists():
            move_folder(target, scratch / "old")
        move_folder(scratch / "new", target, last=SAVED_MODEL_FILE)
        remove_folder(scratch)
        _logger.info("SavedModel: %s", target)
        other = folder.write_with(lambda local: job.model.export_weights(weights, local), job.output)
        if other is not None:
            _logger.info("Weights: %s", other)


def _export_to(model: Model, checkpoint: Optional[Checkpoint], target: AnyPath) -> Arrays:
    example = _example_specs(model)
    with fresh_graph(model.config), tf.Session() as session:
        inputs = nest.map_structure(lambda spec: tf.placeholder(spec.dtype, [None, *spec.shape.as_list()]), example)
        program = model.program(Mode.PREDICT, None)
        outputs = name_outputs(program, call_stages(program.stages, program.inputs, inputs))
        initialise(session, model, Mode.PREDICT, checkpoint)
        write_saved_model(session, str(target), inputs, outputs)
        return read_variables(session, variables_by_name())


def _example_specs(model: Model) -> Any:
    with fresh_graph(model.config):
        specs = model.serving_inputs()
        if specs is not None:
            return specs
        examples = model.examples(Mode.PREDICT)
        if examples is None:
            raise UserError("Export needs to know the inputs: name data to predict, or give the model serving_inputs.")
        return examples.dataset.element_spec
