"""BERT-base pre-training in four stages, for the table of memory: AdamW, four micro-batches of one sequence."""

from dataclasses import replace
from typing import Callable

import numpy as np

import bert
import pipestages as ps
from benchmarks.models import bert_data
from benchmarks.workloads import TOKENS, Workload
from pipestages.tfcompat import tf

OPTIONS = {
    "model": "bert",
    "task": "pretraining",
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "seq_length": TOKENS,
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


def prepare(workload: Workload) -> Callable[[], float]:
    fields = bert_data.fields(replace(workload, micro_batch=OPTIONS["micro_batch_size"]))
    with tf.Graph().as_default():
        tf.set_random_seed(1)
        infeed, outfeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices(fields).repeat()), ps.OutfeedQueue()
        with tf.control_dependencies([bert.build_network(infeed, outfeed, opts=OPTIONS, learning_rate=1e-4)]):
            losses = outfeed.dequeue()[0]
        session = ps.Session()
        session.run([tf.global_variables_initializer(), infeed.initializer])
    return lambda: float(np.sum(session.run(losses)))
