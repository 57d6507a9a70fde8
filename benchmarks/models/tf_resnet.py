"""The CIFAR ResNet-20 of the `resnet` package, with batch norm and momentum."""

from typing import Sequence

import numpy as np

from benchmarks.contenders.stock import tf
from benchmarks.models.tf_models import Model
from benchmarks.workloads import LEARNING_RATE, Workload, kernel
from pipestages import compose
from resnet.network import staged_model
from resnet.training import training_arguments

OPTIONS = {"dataset": "cifar-10", "model_size": 20, "batch_norm": True, "optimiser": "momentum", "weight_decay": 0}
LAYERS = ["stage0"] + [f"stage{level}/unit{unit}" for level in (1, 2, 3) for unit in (1, 2, 3)] + ["reduce_mean"]


def model(workload: Workload, mapping: Sequence[int]) -> Model:
    splits = [LAYERS[span.start] for span in workload.stage_layers(len(mapping))[1:]]
    opts = {**OPTIONS, "pipeline_splits": splits, "gradient_accumulation_count": workload.count}
    layers = compose.chain(staged_model(opts), value="image")
    built = training_arguments(layers, compose.Assignment.one_per_stage(layers, list(mapping)), opts)
    arguments = {name: built[name] for name in ("computational_stages", "optimizer_function")}
    dataset = tf.data.Dataset.from_tensor_slices((workload.data("inputs"), workload.labels(10).astype(np.int32)))
    return Model({**arguments, "inputs": [LEARNING_RATE]}, dataset.cache().repeat(), kernel)
