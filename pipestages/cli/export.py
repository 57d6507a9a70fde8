"""`pipestages export`: the unpipelined prediction graph with its weights, as a SavedModel."""

import logging
import shutil
from pathlib import Path
from typing import Any, Dict, Mapping, Optional

from pipestages.cli.plain_loop import call_stages
from pipestages.errors import UserError
from pipestages.run.job import Job
from pipestages.run.model import Arrays, Mode, Model
from pipestages.run.resume import checkpoint_to_use
from pipestages.run.runner import fresh_graph, name_outputs
from pipestages.run.storage import folder
from pipestages.run.storage.checkpoints import Checkpoint
from pipestages.run.storage.saving import writing
from pipestages.run.weights import initialise, read_variables, variables_by_name
from pipestages.tfcompat import nest, tf

SAVED_MODEL = "saved_model"

_logger = logging.getLogger(__name__)


def export(job: Job) -> None:
    """Writes the SavedModel, and the weights in any other layout that the model offers."""
    checkpoint = checkpoint_to_use(job)
    target, scratch = job.output / SAVED_MODEL, job.output / f".{SAVED_MODEL}-partial"
    with folder.claimed(job.output, SAVED_MODEL):
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            weights = _write_saved_model(job.model, checkpoint, scratch / "new")
            if target.exists():
                target.rename(scratch / "old")
            (scratch / "new").rename(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        _logger.info("SavedModel: %s", target)
        other = job.model.export_weights(weights, job.output)
        if other is not None:
            _logger.info("Weights: %s", other)


def _write_saved_model(model: Model, checkpoint: Optional[Checkpoint], target: Path) -> Arrays:
    example = _example_specs(model)
    with fresh_graph(model.config), tf.Session() as session:
        inputs = nest.map_structure(lambda spec: tf.placeholder(spec.dtype, [None, *spec.shape.as_list()]), example)
        program = model.program(Mode.PREDICT, None)
        outputs = name_outputs(program, call_stages(program, inputs))
        initialise(session, model, Mode.PREDICT, checkpoint)
        signature = tf.saved_model.predict_signature_def(_name_inputs(inputs), outputs)
        with writing():
            builder = tf.saved_model.Builder(str(target))
            builder.add_meta_graph_and_variables(
                session,
                [tf.saved_model.SERVING],
                {tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY: signature},
                main_op=tf.tables_initializer(),
                clear_devices=True,
                strip_default_attrs=True,
            )
            builder.save()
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


def _name_inputs(inputs: Any) -> Dict[str, Any]:
    if isinstance(inputs, Mapping) and not any(map(nest.is_nested, inputs.values())):
        return dict(inputs)
    flat = nest.flatten(inputs)
    return {"input": flat[0]} if len(flat) == 1 else {f"input_{place}": tensor for place, tensor in enumerate(flat)}
