"""Where a new session's variables come from."""

import os
from typing import Any, Callable, Dict, Mapping, Optional

from estimators.run_config import RunConfig
from pipestages.run.storage.saving import host_saver
from pipestages.tfcompat import tf


def checkpoint_keys() -> Optional[Dict[str, tf.Variable]]:
    """The default graph's variables by their keys in a checkpoint, or None if each key is the variable's name.

    Keras 3 numbers its random state through the whole process, so each new graph has new names for it.
    """
    variables = tf.global_variables()
    seeds = [variable for variable in variables if variable.op.name.endswith("seed_generator_state")]
    if not seeds:
        return None
    keys = {variable.op.name: f"seed_generator_state/{index}" for index, variable in enumerate(seeds)}
    return {keys.get(variable.op.name, variable.op.name): variable for variable in variables}


def variable_setter(config: RunConfig, checkpoint: Optional[str], warm_start: Any) -> Callable[[tf.Session], Any]:
    """A function that restores `checkpoint`, or without one runs the initializers, after a warm start if there is one.

    Build it once the hooks have added their variables. The saver is left where hooks look for it.
    """
    savers = tf.get_collection_ref(tf.GraphKeys.SAVERS)
    if not savers:
        kept, hours = config.keep_checkpoint_max, config.keep_checkpoint_every_n_hours
        savers.append(host_saver(checkpoint_keys(), max_to_keep=kept, keep_checkpoint_every_n_hours=hours))
    if checkpoint:
        return lambda session: savers[0].restore(session, checkpoint)
    if isinstance(warm_start, Mapping):
        tf.train.warm_start(**warm_start)
    elif isinstance(warm_start, tuple):
        tf.train.warm_start(*warm_start)
    elif warm_start is not None:
        tf.train.warm_start(os.fsdecode(warm_start))
    initializer = tf.global_variables_initializer()
    return lambda session: session.run(initializer)
