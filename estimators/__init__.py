"""Graphcore's `IPUPipelineEstimator`, on every back end and on TensorFlow with or without `tf.estimator`."""

from estimators.estimator import IPUPipelineEstimator
from estimators.run_config import IPURunConfig, RunConfig
from estimators.spec import IPUPipelineEstimatorSpec
from estimators.stock import ModeKeys
from estimators.supervised import make_model_fn

__all__ = ["IPUPipelineEstimator", "IPUPipelineEstimatorSpec", "IPURunConfig", "ModeKeys", "RunConfig", "make_model_fn"]
