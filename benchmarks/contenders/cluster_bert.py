"""BERT-base pre-training for the tables of a cluster: AdamW, and micro-batches of one sequence."""

from dataclasses import replace
from typing import Any, Callable, Dict, Tuple

import numpy as np

import bert
import pipestages as ps
from benchmarks.models import bert_data
from benchmarks.workloads import WORKLOADS, Workload
from pipestages import cluster
from pipestages.graph.buckets import bytes_of
from pipestages.graph.storage import held_by
from pipestages.tfcompat import tf
from pipestages.tfcompat.redirected import Redirected

OPTIONS = {
    "model": "bert",
    "task": "pretraining",
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "seq_length": 128,
    "max_predictions_per_seq": bert_data.MASKED,
    "max_position_embeddings": bert_data.POSITIONS,
    "vocab_size": bert_data.VOCABULARY,
    "micro_batch_size": 1,
    "gradient_accumulation_count": 4,
    "optimizer": "adamw",
    "pipeline_schedule": "Interleaved",
    "pipeline_stages": [["emb", "pos", "hid"], ["hid"] * 4, ["hid"] * 4, ["hid"] * 3 + ["mlm", "nsp"]],
    "device_mapping": [0, 1, 2, 3],
}


def _build(workload: Workload, changes: Dict[str, Any]) -> Tuple[ps.InfeedQueue, tf.Tensor]:
    fields = bert_data.fields(replace(workload, micro_batch=OPTIONS["micro_batch_size"]))
    tf.set_random_seed(1)
    infeed, outfeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices(fields).repeat()), ps.OutfeedQueue()
    with tf.control_dependencies(
        [bert.build_network(infeed, outfeed, opts={**OPTIONS, **changes}, learning_rate=1e-4)]
    ):
        return infeed, outfeed.dequeue()[0]


def prepare(workload: Workload, **changes: Any) -> Callable[[], float]:
    with tf.Graph().as_default():
        (infeed, losses), session = _build(workload, changes), ps.Session()
        session.run([tf.global_variables_initializer(), infeed.initializer])
    return lambda: float(np.sum(session.run(losses)))


def sizes(changes: Dict[str, Any]) -> Tuple[int, int]:
    """The bytes of the weights, and of the optimizer's state on the fullest replica, counted in the graph."""
    devices = [f"/device:CPU:{number}" for number in range(changes["replicas"])]
    here = tuple(cluster.Worker("", "localhost:0", (device,), 1) for device in devices)
    with cluster.using(cluster.Cluster("", here)), tf.Graph().as_default():
        _build(WORKLOADS["bert-mini-4x16"], changes)
        held = np.zeros(len(devices), np.int64)
        for variable in (one for one in tf.global_variables() if not one.trainable):
            slices = variable.store.handles if isinstance(variable, Redirected) else [variable.handle] * len(devices)
            held += [_bytes(handle) for handle in slices]
        return sum(_bytes(variable.handle) for variable in tf.trainable_variables()), int(held.max())


def _bytes(handle: tf.Tensor) -> int:
    return bytes_of(held_by(handle.op))
