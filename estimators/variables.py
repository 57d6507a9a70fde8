"""Where a new session's variables come from."""

import os
from dataclasses import dataclass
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


@dataclass(frozen=True)
class VariableSource:
    """A checkpoint if there is one; else the initializers, with a warm start if there is one."""

    config: RunConfig
    checkpoint: Optional[str]
    warm_start: Any

    def setter(self) -> Callable[[tf.Session], None]:
        """A function that sets the variables. Build it once the hooks have added their variables.

        The saver is left where hooks look for it.
        """
        if not tf.get_collection(tf.GraphKeys.SAVERS):
            tf.add_to_collection(tf.GraphKeys.SAVERS, self._saver())
        saver, checkpoint = tf.get_collection(tf.GraphKeys.SAVERS)[0], self.checkpoint
        if checkpoint:
            return lambda session: saver.restore(session, os.fspath(checkpoint))
        if isinstance(self.warm_start, Mapping):
            tf.train.warm_start(**self.warm_start)
        elif isinstance(self.warm_start, tuple):
            tf.train.warm_start(*self.warm_start)
        elif self.warm_start is not None:
            tf.train.warm_start(os.fsdecode(self.warm_start))
        initializer = tf.global_variables_initializer()
        return lambda session: session.run(initializer)

    def _saver(self) -> tf.train.Saver:
        return host_saver(
            checkpoint_keys(),
            max_to_keep=self.config.keep_checkpoint_max,
            keep_checkpoint_every_n_hours=self.config.keep_checkpoint_every_n_hours,
            save_relative_paths=True,
        )
