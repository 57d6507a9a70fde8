"""BERT-mini pre-training: four layers of width 256, the full vocabulary, a tied word table, and AdamW."""

from typing import Callable, Dict, Sequence

import numpy as np

from benchmarks.workloads import HEADS, TOKENS, WIDTH, Workload, normal

VOCABULARY, MASKED, POSITIONS = 30522, 20, 512
LEARNING_RATE, WEIGHT_DECAY, EPSILON = 1e-4, 0.01, 1e-6
FIRST_STAGE_LAYERS = 3  # the logits over the vocabulary cost about as much as one and a half layers


def initial(name: str, shape: Sequence[int]) -> np.ndarray:
    """A matrix by its name in a checkpoint. Biases and norms start at 0 and 1 on both sides."""
    return 0.02 * normal(name, shape)


def data(workload: Workload) -> Dict[str, np.ndarray]:
    random, leading = np.random.RandomState(0), (workload.count, workload.micro_batch)
    return {
        "input_ids": random.randint(VOCABULARY, size=leading + (TOKENS,)),
        "segment_ids": random.randint(2, size=leading + (TOKENS,)),
        "input_mask": (np.arange(TOKENS) < random.randint(TOKENS - 8, TOKENS + 1, size=leading + (1,))).astype(int),
        "masked_lm_positions": random.randint(TOKENS - 8, size=leading + (MASKED,)),
        "masked_lm_ids": random.randint(VOCABULARY, size=leading + (MASKED,)),
        "next_sentence_labels": random.randint(2, size=leading + (1,)),
    }


def prepare(workload: Workload) -> Callable[[], float]:
    """The real `bert.build_network`."""
    import bert  # here, since the peer shares this module and must not load TensorFlow
    import pipestages as ps
    from pipestages.tfcompat import tf

    opts = {
        "model": "bert",
        "task": "pretraining",
        "hidden_size": WIDTH,
        "num_hidden_layers": workload.layers,
        "num_attention_heads": HEADS,
        "intermediate_size": 4 * WIDTH,
        "seq_length": TOKENS,
        "max_predictions_per_seq": MASKED,
        "max_position_embeddings": POSITIONS,
        "vocab_size": VOCABULARY,
        "micro_batch_size": workload.micro_batch,
        "gradient_accumulation_count": workload.count,
        "hidden_dropout_prob": 0,
        "attention_probs_dropout_prob": 0,
        "optimizer": "adamw",
        "weight_decay_rate": WEIGHT_DECAY,
        "epsilon": EPSILON,
        "max_grad_norm": 0,
        "disable_acc": True,
        "pipeline_schedule": "Interleaved",
        "pipeline_stages": [
            ["emb", "pos"] + ["hid"] * FIRST_STAGE_LAYERS,
            ["hid"] * (workload.layers - FIRST_STAGE_LAYERS) + ["mlm", "nsp"],
        ],
        "device_mapping": [0, 1],
    }
    fields = {name: values.astype(np.int32) for name, values in data(workload).items()}
    fields["masked_lm_weights"] = np.ones_like(fields["masked_lm_ids"], np.float32)
    with tf.Graph().as_default():
        infeed, outfeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices(fields).repeat()), ps.OutfeedQueue()
        with tf.control_dependencies([bert.build_network(infeed, outfeed, opts=opts, learning_rate=LEARNING_RATE)]):
            losses = outfeed.dequeue()[0]
        session = ps.Session()
        session.run([tf.global_variables_initializer(), infeed.initializer])
        for variable in tf.trainable_variables():
            if variable.shape.rank == 2:
                variable.load(initial(variable.op.name, variable.shape.as_list()), session)
    return lambda: float(np.sum(session.run(losses))) / workload.count
