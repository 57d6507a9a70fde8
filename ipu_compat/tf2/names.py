"""Declares the names of Graphcore's TensorFlow 2. Their code needs Keras 2, so only `install` loads it."""

import importlib
from typing import Any, NamedTuple

from ipu_compat.symbols import Namespace, Support

MODEL = "keras.Model"  # no module: its names are the methods that a model gains


class Lazy(NamedTuple):
    """A name in one of this package's modules."""

    module: str
    name: str

    def load(self) -> Any:
        return getattr(importlib.import_module(f"{__package__}.{self.module}"), self.name)


def _declare(space: Namespace, module: str, names: str, note: str = "", support: Support = Support.SUPPORTED) -> None:
    """`Alias=Name` declares another name for something."""
    for alias, _, name in (entry.partition("=") for entry in names.split()):
        space.add(alias, support, Lazy(module, name or alias), note)


def _refuse(space: Namespace, names: str, reason: str) -> None:
    for name in names.split():
        space.refused(name, reason)


_declare(
    Namespace("ipu.ipu_strategy"),
    "strategy",
    "IPUStrategy IPUStrategyV1=IPUStrategy",
    "Replicates Keras models and pipelines. Any other function needs one replica.",
)

_model = Namespace(MODEL)
_METHODS = "keras.methods"
_declare(_model, _METHODS, "set_pipelining_options", "`accumulate_outfeed` has no effect.")
_declare(_model, _METHODS, "set_gradient_accumulation_options", "Also for a model with its own `train_step`.")
_declare(_model, _METHODS, "get_pipeline_stage_assignment set_pipeline_stage_assignment")
_declare(_model, _METHODS, "reset_pipeline_stage_assignment print_pipeline_stage_assignment_summary")
_TUNING = "set_infeed_queue_options set_outfeed_queue_options set_asynchronous_callbacks"
_declare(_model, _METHODS, _TUNING, support=Support.WITHOUT_EFFECT)
_declare(_model, _METHODS, "set_replication_options", "Metrics are over all replicas.", Support.WITHOUT_EFFECT)
_refuse(_model, "export_for_ipu_serving", "It makes an IPU executable. Call `model.save`.")

_keras = Namespace("keras.ipu", exported_by=["ipu.keras"])
_declare(_keras, "keras.marks", "PipelineStage")
_declare(
    _keras,
    "keras.assignments",
    " ".join(
        f"{kind}{entry}PipelineStageAssignment={entry}Assignment"
        for kind in ("Functional", "Sequential", "Model")
        for entry in ("Layer", "NestedModel")
    ),
)
_refuse(
    Namespace("ipu.keras"),
    "Model Sequential PipelineModel PipelineSequential SequentialPipelineModel",
    "It ended with SDK 2.1. Make a `keras.Model` in an `IPUStrategy`'s scope, and call `set_pipelining_options`.",
)

_layers = Namespace("ipu_tensorflow_addons.keras.layers", exported_by=["ipu.keras.layers"])
_LAYERS = "keras.layers"
_declare(_layers, _LAYERS, "LayerNormalization LayerNorm=LayerNormalization Dense SerialDense", "Keras' own layer.")
_declare(_layers, _LAYERS, "LSTM PopnnLSTM=LSTM GRU PopnnGRU=GRU", "Keras' own layer, with its layout of the weights.")
_declare(_layers, _LAYERS, "GroupNormalization GroupNorm=GroupNormalization", "The groups are strided by default.")
_declare(_layers, _LAYERS, "InstanceNormalization InstanceNorm=InstanceNormalization RecomputationCheckpoint")
_declare(_layers, _LAYERS, "Dropout", "The masks are not an IPU's.")
_declare(_layers, _LAYERS, "Embedding", "A gather with a dense gradient.")
_declare(_layers, _LAYERS, "AssumeEqualAcrossReplicas", "An identity.", Support.WITHOUT_EFFECT)
_refuse(_layers, "EffectiveTransformer", "Build the encoder from `keras.layers.MultiHeadAttention`.")
_refuse(_layers, "CTCLoss CTCInferenceLayer CTCPredictionsLayer", "Use `tf.nn.ctc_loss` and its decoders.")

_declare(
    Namespace("ipu_tensorflow_addons.keras.optimizers"),
    "keras.optimizers",
    "AdamIpuOptimizer LAMBIpuOptimizer SGDIpuOptimizer",
    "Computes in float32 at least. Outlining has no effect.",
)
_wrappers = Namespace("keras.ipu.optimizers", exported_by=["ipu.keras.optimizers"])
_refuse(_wrappers, "ALSOptimizer AutomaticLossScalingOptimizer", "Use `keras.mixed_precision.LossScaleOptimizer`.")
_refuse(
    _wrappers,
    "IpuOptimizer CrossReplicaOptimizer MapGradientOptimizer GradientAccumulationOptimizer",
    "Give the model the inner optimizer, with `gradient_transformers` and `set_gradient_accumulation_options`.",
)
