"""BERT as `bert.build_network` and the command line put it together. Inference finds SQuAD's answer spans."""

from typing import Sequence

from benchmarks.contenders.stock import tf
from benchmarks.models import bert_data
from benchmarks.models.tf_models import Model
from benchmarks.workloads import Workload
from bert.keys import KEYS
from bert.program import pipeline_parts
from bert.settings import resolve
from pipestages.run import Config, Mode

OPTIONS = {
    "model": "bert",
    "max_predictions_per_seq": bert_data.MASKED,
    "max_position_embeddings": bert_data.POSITIONS,
    "vocab_size": bert_data.VOCABULARY,
    "hidden_dropout_prob": 0,
    "attention_probs_dropout_prob": 0,
    "optimizer": "adamw",
    "weight_decay_rate": bert_data.WEIGHT_DECAY,
    "epsilon": bert_data.EPSILON,
    "max_grad_norm": 0,
    "disable_acc": True,
}


def model(workload: Workload, mapping: Sequence[int]) -> Model:
    encoders = workload.layers - 2
    layers = [["emb", "pos"]] + [["hid"]] * encoders + [["mlm", "nsp"] if workload.trains else ["loc"]]
    layout = {
        "hidden_size": workload.width,
        "num_hidden_layers": encoders,
        "num_attention_heads": workload.heads,
        "intermediate_size": 4 * workload.width,
        "seq_length": workload.tokens,
        "task": "pretraining" if workload.trains else "squad",
        "micro_batch_size": workload.micro_batch,
        "gradient_accumulation_count": workload.count,
        "pipeline_stages": [sum(layers[span.start : span.stop], []) for span in workload.stage_layers(len(mapping))],
        "device_mapping": list(mapping),
    }
    config = resolve(Config.parse(KEYS, OPTIONS, layout))
    built, _, _ = pipeline_parts(config, Mode.TRAIN if workload.trains else Mode.PREDICT, bert_data.LEARNING_RATE)
    fields = bert_data.fields(workload)
    *stages, last = built["computational_stages"]
    if not workload.trains:
        fields = {name: fields[name] for name in bert_data.INPUTS}
    stages.append(last if workload.trains else lambda *values: tf.reduce_mean(tf.square(last(*values)["start_logits"])))
    arguments = {
        "computational_stages": stages,
        "inputs": built.get("inputs", []),
        "optimizer_function": built.get("optimizer_function"),
    }
    return Model(arguments, tf.data.Dataset.from_tensor_slices(fields).cache().repeat(), bert_data.initial)
