"""The parts of `tf.estimator` that scripts use around Graphcore's estimators, for TensorFlow 2.16 and later."""

import re
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

from estimators import stock
from ipu_compat.symbols import NotSupported
from ipu_compat.vendor.estimators.spec import require_fields
from pipestages.base.notices import report_once
from pipestages.tfcompat import tf

NO_ESTIMATOR = "tf.estimator.Estimator ends with TensorFlow 2.15. IPUEstimator takes the same model_fn."
IS_STOCK = stock.BaseEstimator.__module__ != stock.__name__

# What tf.estimator shares with tf.train.
_SHARED = re.compile(r".*Hook|SessionRun.*|CheckpointSaverListener|NanLoss.*|SecondOrStepTimer|VocabInfo")


class _SpecFields(NamedTuple):
    mode: str
    predictions: Any = None
    loss: Any = None
    train_op: Any = None
    eval_metric_ops: Any = None
    export_outputs: Any = None
    training_chief_hooks: Any = None
    training_hooks: Any = None
    scaffold: Any = None
    evaluation_hooks: Any = None
    prediction_hooks: Any = None


class _EstimatorSpec(_SpecFields):
    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> "_EstimatorSpec":
        given = _SpecFields(*args, **kwargs)
        require_fields(given)
        hooks: Dict[str, Any] = {name: tuple(getattr(given, name) or ()) for name in cls._fields if "hooks" in name}
        return super().__new__(cls, *given._replace(eval_metric_ops=given.eval_metric_ops or {}, **hooks))


class WarmStartSettings(NamedTuple):
    ckpt_to_initialize_from: str
    vars_to_warm_start: Any = ".*"
    var_name_to_vocab_info: Any = None
    var_name_to_prev_var_name: Any = None


class ServingInputReceiver(NamedTuple):
    features: Any
    receiver_tensors: Any


class TrainSpec(NamedTuple):
    input_fn: Any
    max_steps: Optional[int] = None
    hooks: Optional[Sequence[Any]] = None


class EvalSpec(NamedTuple):
    input_fn: Any
    steps: Optional[int] = 100
    name: Optional[str] = None
    hooks: Optional[Sequence[Any]] = None
    exporters: Any = None
    start_delay_secs: int = 120
    throttle_secs: int = 600


def train_and_evaluate(estimator: Any, train_spec: TrainSpec, eval_spec: EvalSpec) -> Tuple[Any, List[Any]]:
    if eval_spec.exporters:
        raise NotSupported("Exporters need tf.estimator. Call the estimator's export_saved_model after training.")
    report_once("Without tf.estimator, train_and_evaluate evaluates once, after training: its timers have no effect.")
    estimator.train(train_spec.input_fn, hooks=train_spec.hooks, max_steps=train_spec.max_steps)
    return estimator.evaluate(eval_spec.input_fn, eval_spec.steps, eval_spec.hooks, name=eval_spec.name), []


class Estimator:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotSupported(NO_ESTIMATOR)


EstimatorSpec: Any = tf.estimator.EstimatorSpec if IS_STOCK else _EstimatorSpec

_OWN: Sequence[Any] = (Estimator, EvalSpec, TrainSpec, WarmStartSettings, train_and_evaluate)
MODULES = {
    "tensorflow.estimator": {
        "EstimatorSpec": EstimatorSpec,
        "ModeKeys": stock.ModeKeys,
        "RunConfig": stock.BaseRunConfig,
        **{value.__name__: value for value in _OWN},
        **{name: getattr(tf.train, name) for name in dir(tf.train) if _SHARED.fullmatch(name)},
    },
    "tensorflow.estimator.export": {"ServingInputReceiver": ServingInputReceiver},
}
