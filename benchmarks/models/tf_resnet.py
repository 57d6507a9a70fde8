"""The CIFAR ResNet-20 of the `resnet` package, with batch norm and momentum."""

from typing import Sequence

import numpy as np

from benchmarks.contenders.stock import tf
from benchmarks.models.tf_models import Model
from benchmarks.workloads import LEARNING_RATE, Workload, kernel
from pipestages import compose
from resnet.network import staged_model
from resnet.settings import training_config
from resnet.training import training_arguments

OPTIONS = {"dataset": "cifar-10", "model_size": 20, "optimiser": "momentum", "weight_decay": 0, "loss_scaling": 1}
LAYERS = ["stage0"] + [f"stage{level}/unit{unit}" for level in (1, 2, 3) for unit in (1, 2, 3)] + ["reduce_mean"]


def model(workload: Workload, mapping: Sequence[int]) -> Model:
    splits = [LAYERS[span.start] for span in workload.stage_layers(len(mapping))[1:]]
    opts = {**OPTIONS, "pipeline_splits": splits, "gradient_accumulation_count": workload.count}
    layers = compose.chain(staged_model(opts), value="image")
    assignment = compose.Assignment.one_per_stage(layers, list(mapping))
    built = training_arguments(layers, assignment, training_config(opts), LEARNING_RATE)
    arguments = {name: built[name] for name in ("computational_stages", "optimizer_function", "inputs")}
    dataset = tf.data.Dataset.from_tensor_slices((workload.data("inputs"), workload.labels(10).astype(np.int32)))
    return Model(arguments, dataset.cache().repeat(), kernel)
