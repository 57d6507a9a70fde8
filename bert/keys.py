"""BERT's config keys. They are Graphcore's wherever Graphcore has one."""

import dataclasses
import re
from typing import Any, List

from bert.config import ACTIVATIONS, BertConfig
from bert.layout import TOKENS
from pipestages.base import values
from pipestages.base.values import boolean, choice, either, integer, list_of, mapping_of, number, path, positive, text
from pipestages.config.keys import FREE, IPU, PLANNER_KEYS, Key, for_commands, without_effect
from pipestages.optim.rates import BERT_SCHEDULES
from pipestages.run.storage.hub import COMMITS

PRETRAINING, SQUAD, GLUE = "pretraining", "SQuAD", "GLUE"


def _fraction(value: Any) -> float:
    fraction = number(0, 1)(value)
    if fraction == 1:
        raise ValueError("expected a number from 0 up to, but not including, 1")
    return fraction


def _precision(value: Any) -> str:
    return choice("16", "32")(integer()(value))


def _architecture(value_type: values.ValueType, *names: str) -> List[Key]:
    """Keys for fields of `BertConfig`, which has their defaults and descriptions."""
    docs = dict(re.findall(r"^ +(\w+): (.+)$", BertConfig.__doc__ or "", re.MULTILINE))
    return [Key(name, value_type, getattr(BertConfig, name), doc=docs.get(name, "")) for name in names]


_MODEL = (
    *_architecture(integer(1), "vocab_size", "hidden_size", "num_attention_heads", "intermediate_size"),
    *_architecture(integer(1, 1000), "num_hidden_layers"),
    *_architecture(integer(1), "max_position_embeddings", "type_vocab_size"),
    *_architecture(positive, "initializer_range", "layer_norm_eps"),
    *_architecture(_fraction, "hidden_dropout_prob", "attention_probs_dropout_prob", "glue_dropout_prob"),
    *_architecture(choice(*ACTIVATIONS), "hidden_act", "feed_forward_act"),
    *_architecture(number(-60000, -1), "attention_mask_value"),  # It has to fit in float16.
    *_architecture(boolean, "gelu_approximate", "use_qkv_split", "use_qkv_bias", "use_attention_projection_bias"),
    *_architecture(boolean, "use_cls_layer", "use_prediction_bias", "groupbert"),
    *_architecture(integer(1), "groupbert_conv_kernel_size", "groupbert_conv_group_size"),
    *_architecture(integer(1), "groupbert_ffn_output_groups"),
    Key(
        "task",
        choice(PRETRAINING, SQUAD, GLUE),
        doc="`pretraining`, `SQuAD` or `GLUE`; unset, it follows the last layer or `task_name`, or is pre-training.",
    ),
    Key("task_name", text, doc="The GLUE task, such as `sst2`, which sets the number of logits."),
    Key(
        "conventions",
        choice("standard", "graphcore"),
        doc="Whose defaults apply: `standard` if the config has a `model` key, and otherwise `graphcore`.",
    ),
    Key("precision", _precision, "32", doc="`16` computes in float16 on a GPU or an IPU, and in float32 on a CPU."),
    Key("seq_length", integer(5), 128, doc="Tokens in an example."),
    Key("max_predictions_per_seq", integer(1), 20, doc="The most masked tokens in a pre-training example."),
    Key("static_mask", boolean, False, doc="Pre-training examples have Graphcore's layout, masked tokens first."),
    Key("trim_padding", boolean, False, doc="Cut each micro-batch to its longest example; not on IPUs."),
)

_PIPELINE = (
    Key(
        "pipeline_stages",
        list_of(list_of(choice(*TOKENS))),
        role=FREE,
        doc="Each stage's layers; unset, the encoder layers are divided evenly among `shards` devices.",
    ),
    Key("device_mapping", list_of(integer(0)), role=FREE, doc="Each stage's device; unset, each has its own."),
    Key("replicated_tensor_sharding", boolean, role=FREE, doc="Divide the optimizer's state among the replicas."),
    Key("layers_per_ipu", list_of(integer(-1)), role=FREE, doc="Each device's encoder layers; -1 divides the rest."),
    *(dataclasses.replace(key, aliases=("ipus_per_replica",)) if key.name == "shards" else key for key in PLANNER_KEYS),
    Key("global_batch_size", integer(1), doc="Examples in a step; it sets `gradient_accumulation_count`."),
    Key(
        "recomputation_mode",
        choice("Auto", "RecomputeThenBackpropagate", "RecomputeAndBackpropagateInterleaved"),
        role=FREE,
        doc="As for `pipeline()`; unset, interleaved when recomputing under `Grouped` or `Sequential`, else `Auto`.",
    ),
)

_OPTIMISATION = (
    Key(
        "optimizer",
        choice("sgd", "momentum", "adamw", "mpadamw", "lamb"),
        "adamw",
        aliases=("optimiser",),
        doc="`sgd`, `momentum`, `adamw`, `mpadamw` (the same update) or `lamb`.",
    ),
    Key("momentum", _fraction, 0.984375, doc="The momentum of the optimizer `momentum`."),
    Key("beta1", _fraction, 0.9, doc="The decay of the first moment in AdamW and LAMB."),
    Key("beta2", _fraction, 0.999, doc="The decay of the second moment in AdamW and LAMB."),
    Key("epsilon", positive, 1e-6, doc="Added to the second moment's root (Graphcore's conventions: 1e-4)."),
    Key("weight_decay_rate", number(0), 0.01, doc="The weight decay of AdamW and LAMB (Graphcore's conventions: 0)."),
    Key("use_debiasing", boolean, True, doc="Correct the moments' bias (Graphcore's conventions: false)."),
    Key("adam_first_step", integer(1), 1, doc="Where AdamW's bias correction starts (Graphcore's conventions: 2)."),
    Key("debias_weight_decay", boolean, False, doc="Debias AdamW's decay too (Graphcore's conventions: true)."),
    Key("lamb_decays_gamma", boolean, False, doc="LAMB decays `gamma` (Graphcore's conventions: unless GroupBERT)."),
    Key(
        "max_grad_norm",
        number(0),
        doc="The global norm to clip to, or 0 for none; unset, AdamW clips to 1 (Graphcore's conventions: `replicas`).",
    ),
    Key("use_mpclip", boolean, False, doc="LAMB clips the gradient as AdamW does."),
    Key("use_nvlamb", boolean, False, doc="LAMB clips the gradient to a global norm of 1."),
    Key("reduction_type", choice("mean", "sum"), "mean", doc="`mean` or `sum`, over micro-batches and replicas."),
    Key("loss_scaling", either(positive, choice("dynamic")), 1.0, doc="The loss scale, or `dynamic`; it cancels."),
    Key("loss_scaling_by_step", mapping_of(integer(0), positive), doc="The loss scale from each of these steps on."),
    Key("disable_acc", boolean, False, FREE, doc="Leave the accuracies out of pre-training's outputs."),
)

_SCHEDULE = for_commands(
    Key("epochs", positive, role=FREE, doc="The length of the run, unless `num_train_steps` is set."),
    Key("base_learning_rate", number(0), 2e-5, doc="The peak learning rate."),
    Key("lr_schedule", choice(*BERT_SCHEDULES), BERT_SCHEDULES[0], doc="How the rate changes after the warm-up."),
    Key("warmup", number(0), 0.1, doc="The warm-up: a whole number of steps, or a fraction of the run."),
    Key("lr_power", either(number(0), list_of(number(0))), 1.0, doc="The power of warm-up and decay, or one for each."),
    Key("lr_schedule_by_step", mapping_of(integer(0), number(0)), doc="For `custom`: the rate from each step on."),
    Key("decay_rate", number(0), doc="For `natural_exponential`: each drop multiplies the rate by exp(-`decay_rate`)."),
    Key("decay_steps", integer(1), doc="For `natural_exponential`: steps between drops."),
)

_DATA = for_commands(
    Key("allow_checkpoint_mismatch", boolean, False, FREE, doc="Load `init_checkpoint` even if it does not fit."),
    Key("vocab_file", path, doc="A `vocab.txt`, a `tokenizer.json` or a model; unset, that of `init_checkpoint`."),
    Key("do_lower_case", boolean, doc="Lower the case of text; unset, as the checkpoint or the vocabulary does."),
    COMMITS,
    Key("train_file", path, doc="The training data of pre-training or SQuAD."),
    Key("predict_file", path, role=FREE, aliases=("eval_file", "test_file"), doc="The data to evaluate or predict."),
    Key("duplicate_factor", integer(1), 5, doc="How many times pre-training examples cover the text."),
    Key("version_2_with_negative", boolean, False, doc="SQuAD 2.0: a question may have no answer."),
    Key("doc_stride", integer(1), 128, doc="Tokens from the start of one SQuAD window to the next."),
    Key("max_query_length", integer(1), 64, doc="SQuAD questions are cut to this many tokens."),
    Key("n_best_size", integer(1), 20, FREE, doc="How many starts and ends of each SQuAD window are paired."),
    Key("max_answer_length", integer(1), 30, FREE, doc="The most tokens in a SQuAD answer."),
    Key("null_score_diff_threshold", number(), 0.0, FREE, doc="By how much no answer must beat the best span."),
    Key("data_dir", path, doc="The folder of a GLUE task's TSV files."),
)

_IPU_ONLY = (
    Key(
        "available_memory_proportion",
        either(number(0, 1), list_of(number(0, 1))),
        role=IPU,
        doc="The part of an IPU's memory that a matmul may use: one value, or one for each device.",
    ),
    Key("partials_type", choice("half", "float"), role=IPU, doc="An IPU's type for partial sums: `half` or `float`."),
    Key("scheduler", text, role=IPU, doc="The IPU compiler's scheduling algorithm."),
    Key("stochastic_rounding", boolean, role=IPU, doc="IPUs round at random; unset, they do if `precision` is 16."),
    Key("fp_exceptions", boolean, role=IPU, doc="IPUs stop at an invalid operation, a division by 0 or an overflow."),
    Key("no_outlining", boolean, role=IPU, doc="The IPU compiler does not reuse the code of repeated parts."),
    Key("variable_offloading", boolean, role=IPU, doc="Keep the optimizer's state outside the IPUs' own memory."),
    Key("ipu_replica_identical_seed", boolean, role=IPU, doc="Give the IPUs of all replicas the same seed."),
    Key("min_remote_tensor_size", integer(0), role=IPU, doc="The fewest bytes of a tensor that an IPU offloads."),
    Key("max_cross_replica_sum_buffer_size", integer(0), role=IPU, doc="Bytes of cross-replica sums that IPUs merge."),
    Key("max_reduce_scatter_buffer_size", integer(0), role=IPU, doc="Bytes of reduce-scatters that IPUs merge."),
    *without_effect(boolean, IPU, "sync_replicas_independently", "use_lr_fp32", "increase_optimiser_precision"),
    *without_effect(boolean, IPU, "profile", "execution_profile", "generate_report"),
    *without_effect(text, IPU, "profile_dir"),
    *without_effect(integer(0), IPU, "matmul_serialize_factor"),
)

# These steer Graphcore's scripts. Here the command says what to do, results go to the output folder, features are
# not cached, and data is shuffled whole. weight_norm_clip does nothing in Graphcore's scripts either.
UNUSED = (
    *without_effect(boolean, FREE, "do_training", "do_predict", "do_evaluation", "verbose_logging"),
    *without_effect(path, FREE, "output_dir", "tfrecord_dir"),
    *without_effect(integer(0), FREE, "buffer_size", "parallel_io_threads"),
    *without_effect(number(0), FREE, "weight_norm_clip"),
)

KEYS = (*_MODEL, *_PIPELINE, *_OPTIMISATION, *_SCHEDULE, *_DATA, *_IPU_ONLY, *UNUSED)
