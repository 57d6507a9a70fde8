"""How an estimator's variables get their values: from a checkpoint, or from a warm start and a scaffold."""

import contextlib
from typing import Any, Dict, Mapping, Optional, Sequence

from estimators.model_dir import named_checkpoint
from estimators.run_config import RunConfig
from pipestages.base.filesystem.paths import AnyPath
from pipestages.base.text import shorten
from pipestages.errors import UserError
from pipestages.graph.walking import in_order, sources
from pipestages.run.storage.reading import literal_prefix
from pipestages.run.storage.saving import host_saver
from pipestages.tfcompat import tf


def given_scaffold(scaffold: Any) -> tf.train.Scaffold:
    """A spec's scaffold, once the stages have made their variables. Without one, it is an empty one."""
    made = scaffold() if callable(scaffold) else scaffold or tf.train.Scaffold()
    if not isinstance(made, tf.train.Scaffold):
        raise TypeError(f"`scaffold` must be a tf.train.Scaffold or a function that returns one, not {made!r}.")
    return made


def with_saver(scaffold: tf.train.Scaffold, config: RunConfig) -> tf.train.Scaffold:
    """`scaffold` with a built saver, which is also left where hooks look for it. Call it once all variables exist."""
    savers = tf.get_collection_ref(tf.GraphKeys.SAVERS)
    kept, hours = config.keep_checkpoint_max, config.keep_checkpoint_every_n_hours
    saver = scaffold.saver or (savers and savers[0])
    saver = saver or host_saver(_checkpoint_keys(), max_to_keep=kept, keep_checkpoint_every_n_hours=hours)
    saver.build()
    savers[:] = [saver]
    return tf.train.Scaffold(saver=saver, copy_from_scaffold=scaffold)


def require_saved(saver: tf.train.Saver, variables: Sequence[tf.Variable]) -> None:
    """Refuses a saver that leaves out any of `variables`, whose values would be lost."""
    restore_op = tf.get_default_graph().get_operation_by_name(saver.saver_def.restore_op_name)
    saved = set(in_order([restore_op], sources))
    missing = [variable.op.name for variable in variables if variable.op not in saved]
    if missing:
        raise UserError(
            f"The scaffold's saver leaves out {shorten(missing)}. Stages make their variables after `model_fn` has "
            "returned: give `scaffold` as a function, or the saver defer_build=True."
        )


def set_variables(
    session: tf.Session, scaffold: tf.train.Scaffold, checkpoint: Optional[AnyPath], warm_start: Any
) -> None:
    """Restores `checkpoint`, or else initialises, in the order of TensorFlow's `SessionManager`.

    The scaffold's ops come on top of the usual initializers, since it cannot know the pipeline's own variables.
    """
    if checkpoint:
        restore(session, scaffold.saver, checkpoint)
    else:
        _initialise(session, scaffold, warm_start)
    _require_ready(session, scaffold.ready_for_local_init_op, "ready_for_local_init_op")
    feed = getattr(scaffold, "local_init_feed_dict", None)
    session.run(tf.local_variables_initializer(), feed)
    session.run(tf.tables_initializer() if scaffold.local_init_op is None else scaffold.local_init_op, feed)
    _require_ready(session, scaffold.ready_op, "ready_op")


def restore(session: tf.Session, saver: tf.train.Saver, checkpoint: AnyPath) -> None:
    session.run(tf.train.get_global_step().initializer)  # a saver that is not for training may leave it out
    try:
        with literal_prefix(checkpoint) as prefix:
            saver.restore(session, prefix)
    except (tf.errors.DataLossError, tf.errors.OutOfRangeError):
        raise UserError(
            f"{checkpoint} is damaged. Move its files away to go on from the checkpoint before it."
        ) from None


def _initialise(session: tf.Session, scaffold: tf.train.Scaffold, warm_start: Any) -> None:
    initializers = [(variable, variable.initializer) for variable in tf.global_variables()]
    with contextlib.ExitStack() as stack:
        if warm_start is not None:
            settings = dict(_warm_start_keywords(warm_start))
            source = settings.pop("ckpt_to_initialize_from")
            prefix = named_checkpoint(source)
            if prefix is None:
                raise UserError(f"warm_start_from is {source}, which holds no checkpoint.")
            tf.train.warm_start(stack.enter_context(literal_prefix(prefix)), **settings)
        session.run(tf.global_variables_initializer(), scaffold.init_feed_dict)
        if scaffold.init_op is not None:
            session.run(scaffold.init_op, scaffold.init_feed_dict)
            # It was built before the warm start replaced these initializers, and may have run the old ones.
            session.run([v.initializer for v, old in initializers if v.initializer is not old])
    if scaffold.init_fn is not None:
        scaffold.init_fn(session)


def _warm_start_keywords(warm_start: Any) -> Mapping[str, Any]:
    if isinstance(warm_start, Mapping):
        return warm_start
    names = ("ckpt_to_initialize_from", "vars_to_warm_start", "var_name_to_vocab_info", "var_name_to_prev_var_name")
    return dict(zip(names, warm_start if isinstance(warm_start, tuple) else [warm_start]))


def _require_ready(session: tf.Session, ready_op: Optional[tf.Tensor], name: str) -> None:
    lacking = None if ready_op is None else session.run(ready_op)
    if lacking is not None and lacking.size:
        raise UserError(
            f"The scaffold's {name} says that the model is not ready: {shorten(lacking.astype(str).tolist())}."
        )


def _checkpoint_keys() -> Optional[Dict[str, tf.Variable]]:
    """The default graph's variables by their keys in a checkpoint, or None if each key is the variable's name.

    Keras 3 numbers its random state through the whole process, so each new graph has new names for it.
    """
    variables = tf.global_variables()
    seeds = [variable for variable in variables if variable.op.name.endswith("seed_generator_state")]
    if not seeds:
        return None
    keys = {variable.op.name: f"seed_generator_state/{index}" for index, variable in enumerate(seeds)}
    return {keys.get(variable.op.name, variable.op.name): variable for variable in variables}
