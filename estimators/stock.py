"""The classes of `tf.estimator` that ours extend, and what takes their place from TensorFlow 2.16 on."""

import dataclasses
import logging
import os
import tempfile
from typing import Any, Dict, Optional

from pipestages.tfcompat import tf


class _ModeKeys:
    """The modes that a `model_fn` is called in: `TRAIN`, `EVAL` and `PREDICT`."""

    TRAIN = "train"
    EVAL = "eval"
    PREDICT = "infer"


@dataclasses.dataclass(frozen=True)
class _RunConfig:
    """The settings of `tf.estimator.RunConfig` that apply to one process, with its defaults."""

    model_dir: Optional[str] = None
    tf_random_seed: Optional[int] = None
    save_summary_steps: Optional[int] = 100
    save_checkpoints_steps: Any = ...
    save_checkpoints_secs: Any = ...
    session_config: Optional[tf.ConfigProto] = None
    keep_checkpoint_max: Optional[int] = 5
    keep_checkpoint_every_n_hours: float = 10000
    log_step_count_steps: Optional[int] = 100

    def __post_init__(self) -> None:
        steps, seconds = self.save_checkpoints_steps, self.save_checkpoints_secs
        if steps not in (..., None) and seconds not in (..., None):
            raise ValueError(f"Set save_checkpoints_steps ({steps}) or save_checkpoints_secs ({seconds}), not both.")
        if seconds is ...:
            object.__setattr__(self, "save_checkpoints_secs", 600 if steps is ... else None)
        if steps is ...:
            object.__setattr__(self, "save_checkpoints_steps", None)
        for name, value in vars(self).items():
            if name.startswith(("save_", "keep_", "log_")) and value is not None and value < 0:
                raise ValueError(f"{name} must be 0 or more, not {value}.")

    def replace(self, **changes: Any) -> Any:
        """A copy of the config with some settings changed.

        Args:
            **changes: new values for the stock settings.
        """
        if changes.get("save_checkpoints_steps") or changes.get("save_checkpoints_secs"):
            changes = {"save_checkpoints_steps": None, "save_checkpoints_secs": None, **changes}
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        copy = object.__new__(type(self))
        vars(copy).update({**vars(self), **vars(_RunConfig(**{**settings, **changes}))})
        return copy


class _Estimator:
    """The bookkeeping of `tf.estimator.Estimator`."""

    def __init__(self, model_fn: Any, model_dir: Optional[str], config: Any, params: Optional[Dict[str, Any]]) -> None:
        if model_dir and config.model_dir and model_dir != config.model_dir:
            raise ValueError(f"model_dir is {model_dir!r}, but the config's is {config.model_dir!r}. Give only one.")
        self.model_dir = model_dir or config.model_dir or tempfile.mkdtemp()
        if not (model_dir or config.model_dir):
            logging.getLogger("pipestages.estimators").warning("Using a temporary model_dir: %s", self.model_dir)
        self.config = config.replace(model_dir=self.model_dir)
        self.model_fn = model_fn
        self.params = dict(params or {})

    def eval_dir(self, name: Optional[str] = None) -> str:
        """The folder of an evaluation's summaries.

        Args:
            name: the name that `evaluate` was given, if any.
        """
        return os.path.join(self.model_dir, f"eval_{name}" if name else "eval")


def _stock(name: str, fallback: type) -> Any:
    try:
        return getattr(tf.estimator, name)
    except (AttributeError, ImportError):  # up to 2.15 the name loads a separate package, which may be absent
        return fallback


ModeKeys = _stock("ModeKeys", _ModeKeys)
BaseRunConfig = _stock("RunConfig", _RunConfig)
BaseEstimator = _stock("Estimator", _Estimator)
