"""Moving values between files, arrays and the variables of the default graph, always by name."""

import logging
from typing import Dict, Optional

import numpy as np

from pipestages import optim
from pipestages.base.text import shorten
from pipestages.errors import UserError
from pipestages.run.model import Arrays, Mode, Model
from pipestages.run.storage.checkpoints import Checkpoint
from pipestages.run.storage.reading import literal_prefix, read_weights
from pipestages.run.storage.saving import batches, non_finite
from pipestages.tfcompat import tf

_logger = logging.getLogger(__name__)


def variables_by_name() -> Dict[str, tf.Variable]:
    """The variables that a checkpoint holds, under the names it gives them."""
    return {variable.op.name: variable for variable in tf.global_variables()}


def read_variables(session: tf.Session, variables: Dict[str, tf.Variable]) -> Arrays:
    """Copies of the variables' values, which later steps cannot change."""
    return {name: np.array(value) for batch in batches(variables) for name, value in session.run(batch).items()}


def initialise(session: tf.Session, model: Model, mode: Mode, checkpoint: Optional[Checkpoint]) -> None:
    """Gives every variable its value: from `checkpoint`, or else from `init_checkpoint` and the initializers."""
    variables = variables_by_name()
    if checkpoint is not None:
        _restore(session, checkpoint, variables)
    else:
        values = _imported_weights(model, mode, variables) if model.config["init_checkpoint"] else {}
        # Loaded values come first, because an initializer may read another variable, as a moving average's does.
        Assigner({name: variables[name] for name in values}).assign(session, values)
        session.run([variable.initializer for name, variable in variables.items() if name not in values])
    session.run([tf.local_variables_initializer(), tf.tables_initializer()])


class Assigner:
    """Sets variables from arrays, without storing the arrays in the graph."""

    def __init__(self, variables: Dict[str, tf.Variable]) -> None:
        self._feeds = {name: tf.placeholder(v.dtype.base_dtype, v.shape) for name, v in variables.items()}
        self._ops = {name: tf.group(variables[name].assign(feed)) for name, feed in self._feeds.items()}

    def assign(self, session: tf.Session, values: Arrays) -> None:
        for batch in batches({name: self._feeds[name] for name in values}):
            session.run([self._ops[name] for name in batch], {feed: values[name] for name, feed in batch.items()})


def _restore(session: tf.Session, checkpoint: Checkpoint, variables: Dict[str, tf.Variable]) -> None:
    assigner = Assigner(variables)
    with literal_prefix(checkpoint.prefix) as prefix:
        for batch in batches(variables):
            values = read_weights(prefix, batch)
            missing = [name for name in batch if name not in values]
            if missing:
                raise UserError(f"{checkpoint.folder} is of another model: it lacks {shorten(missing)}.")
            _check_shapes(values, variables, str(checkpoint.folder))
            assigner.assign(session, values)


def _imported_weights(model: Model, mode: Mode, variables: Dict[str, tf.Variable]) -> Arrays:
    source = model.config["init_checkpoint"]
    offered = model.initial_weights({name: tuple(variable.shape.as_list()) for name, variable in variables.items()})
    # These count the steps of the run that wrote them, and a new run starts at step 0.
    counters = {"global_step", *(variable.op.name for variable in optim.loss_scale_state().values())}
    loaded = {name: value for name, value in offered.items() if name in variables and name not in counters}
    trainable = [variable.op.name for variable in tf.trainable_variables()]
    if not any(name in loaded for name in trainable):
        raise UserError(
            f"init_checkpoint {source} is of another model: it has {shorten(list(offered), 4)}, "
            f"and this model has {shorten(trainable, 4)}."
        )
    _check_shapes(loaded, variables, f"init_checkpoint {source}")
    if non_finite(loaded):
        raise UserError(f"init_checkpoint {source} has values that are not finite in {shorten(non_finite(loaded))}.")
    dropped = [name for name in offered if name not in loaded]
    left = [name for name in trainable if name not in loaded]
    for title, names in ((f"Loaded from {source}", list(loaded)), ("Dropped", dropped), ("Left random", left)):
        if names:
            limit = len(names) if _logger.isEnabledFor(logging.DEBUG) else 8
            _logger.info("%s (%d): %s", title, len(names), shorten(names, limit))
    if left and mode is not Mode.TRAIN and not model.config["generated_data"]:
        raise UserError(
            f"init_checkpoint {source} lacks {shorten(left, 4)}, which would be random. Train from it first, or choose "
            "weights that were trained for this task."
        )
    return loaded


def _check_shapes(values: Arrays, variables: Dict[str, tf.Variable], source: str) -> None:
    for name, value in values.items():
        found, wanted = list(np.shape(value)), variables[name].shape.as_list()
        if found != wanted:
            raise UserError(f"{name} has the shape {found} in {source}, but {wanted} in this config's model.")
