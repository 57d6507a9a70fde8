"""The workloads in TensorFlow, in the one form that both the pipeline and the plain loops run."""

import importlib
from typing import Any, Callable, Dict, NamedTuple, Optional, Sequence

import numpy as np

from benchmarks.contenders.stock import tf
from benchmarks.workloads import Workload


class Model(NamedTuple):
    """
    Attributes:
        arguments: keywords of `pipeline()`. The last stage's first output is what the contenders are compared by.
        initial: gives a matrix or a filter its first value from its name and shape, where the model's own is random.
    """

    arguments: Dict[str, Any]
    dataset: Any
    initial: Optional[Callable[[str, Sequence[int]], np.ndarray]] = None

    def initialise(self, session: Any) -> None:
        session.run(tf.global_variables_initializer())
        for variable in tf.trainable_variables():
            if self.initial and variable.shape.rank > 1:
                variable.load(self.initial(variable.op.name, variable.shape.as_list()), session)


def model(workload: Workload, mapping: Sequence[int]) -> Model:
    module = {"bert": "tf_bert", "resnet": "tf_resnet"}.get(workload.kind, "tf_layers")
    return importlib.import_module("benchmarks.models." + module).model(workload, mapping)
