"""BERT's config keys. They are Graphcore's wherever Graphcore has one."""

import dataclasses
from typing import Any

from bert.config import ACTIVATIONS, BertConfig
from bert.layout import TOKENS
from pipestages.base.values import (
    ValueType,
    boolean,
    choice,
    either,
    integer,
    list_of,
    mapping_of,
    number,
    path,
    positive,
    text,
)
from pipestages.optim.rates import BERT_SCHEDULES
from pipestages.run import PLANNER_KEYS, Key, Role

PRETRAINING, SQUAD, GLUE = "pretraining", "SQuAD", "GLUE"


def _fraction(value: Any) -> float:
    fraction = number(0, 1)(value)
    if fraction == 1:
        raise ValueError("expected a number from 0 up to, but not including, 1")
    return fraction


def _precision(value: Any) -> str:
    return choice("16", "32")(integer()(value))


def _architecture(value_type: ValueType, *names: str) -> Any:
    return (Key(name, value_type, getattr(BertConfig, name)) for name in names)


def _without_default(value_type: ValueType, role: Role, *names: str) -> Any:
    return (Key(name, value_type, role=role) for name in names)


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
    Key("task", choice(PRETRAINING, SQUAD, GLUE)),
    Key("conventions", choice("standard", "graphcore")),
    Key("precision", _precision, "32"),
    Key("allow_checkpoint_mismatch", boolean, False, Role.FREE),
)

_PIPELINE = (
    Key("pipeline_stages", list_of(list_of(choice(*TOKENS))), role=Role.FREE),
    Key("device_mapping", list_of(integer(0)), role=Role.FREE),
    Key("replicated_tensor_sharding", boolean, role=Role.FREE),
    Key("layers_per_ipu", list_of(integer(-1)), role=Role.FREE),
    *(dataclasses.replace(key, aliases=("ipus_per_replica",)) if key.name == "shards" else key for key in PLANNER_KEYS),
    Key("global_batch_size", integer(1)),
    Key(
        "recomputation_mode",
        choice("Auto", "RecomputeThenBackpropagate", "RecomputeAndBackpropagateInterleaved"),
        role=Role.FREE,
    ),
)

_OPTIMISATION = (
    Key("optimizer", choice("sgd", "momentum", "adamw", "mpadamw", "lamb"), "adamw", aliases=("optimiser",)),
    Key("momentum", _fraction, 0.984375),
    Key("beta1", _fraction, 0.9),
    Key("beta2", _fraction, 0.999),
    Key("epsilon", positive, 1e-6),
    Key("weight_decay_rate", number(0), 0.01),
    Key("use_debiasing", boolean, True),
    Key("adam_first_step", integer(1), 1),
    Key("debias_weight_decay", boolean, False),
    Key("lamb_decays_gamma", boolean, False),
    Key("max_grad_norm", number(0)),
    Key("use_mpclip", boolean, False),
    Key("use_nvlamb", boolean, False),
    Key("reduction_type", choice("mean", "sum"), "mean"),
    Key("loss_scaling", either(positive, choice("dynamic")), 1.0),
    Key("loss_scaling_by_step", mapping_of(integer(0), positive)),
    Key("epochs", positive, role=Role.FREE),
    Key("base_learning_rate", number(0), 2e-5),
    Key("lr_schedule", choice(*BERT_SCHEDULES), BERT_SCHEDULES[0]),
    Key("warmup", number(0), 0.1),
    Key("lr_power", either(number(0), list_of(number(0))), 1.0),
    Key("lr_schedule_by_step", mapping_of(integer(0), number(0))),
    Key("decay_rate", number(0)),
    Key("decay_steps", integer(1)),
    Key("disable_acc", boolean, False, Role.FREE),
)

_DATA = (
    Key("seq_length", integer(4), 128),
    Key("trim_padding", boolean, False),
    Key("vocab_file", path),
    Key("do_lower_case", boolean, True),
    Key("train_file", path),
    Key("predict_file", path, role=Role.FREE, aliases=("eval_file", "test_file")),
    # Pre-training
    Key("max_predictions_per_seq", integer(1), 20),
    Key("static_mask", boolean, False),
    Key("duplicate_factor", integer(1), 5),
    # SQuAD
    Key("version_2_with_negative", boolean, False),
    Key("doc_stride", integer(1), 128),
    Key("max_query_length", integer(1), 64),
    Key("n_best_size", integer(1), 20, Role.FREE),
    Key("max_answer_length", integer(1), 30, Role.FREE),
    Key("null_score_diff_threshold", number(), 0.0, Role.FREE),
    # GLUE
    Key("task_name", text),
    Key("data_dir", path),
)

_IPU_ONLY = (
    Key("available_memory_proportion", either(number(0, 1), list_of(number(0, 1))), role=Role.IPU),
    Key("partials_type", choice("half", "float"), role=Role.IPU),
    *_without_default(text, Role.IPU, "scheduler", "profile_dir"),
    *_without_default(boolean, Role.IPU, "stochastic_rounding", "fp_exceptions", "no_outlining", "variable_offloading"),
    *_without_default(boolean, Role.IPU, "sync_replicas_independently", "use_lr_fp32"),
    *_without_default(boolean, Role.IPU, "ipu_replica_identical_seed", "increase_optimiser_precision"),
    *_without_default(boolean, Role.IPU, "profile", "execution_profile", "generate_report"),
    *_without_default(integer(0), Role.IPU, "min_remote_tensor_size", "matmul_serialize_factor"),
    *_without_default(integer(0), Role.IPU, "max_cross_replica_sum_buffer_size", "max_reduce_scatter_buffer_size"),
)

# These steer Graphcore's scripts. Here the command says what to do, results go to the output folder, features are
# not cached, and data is shuffled whole. weight_norm_clip does nothing in Graphcore's scripts either.
UNUSED = (
    *_without_default(boolean, Role.FREE, "do_training", "do_predict", "do_evaluation", "verbose_logging"),
    *_without_default(path, Role.FREE, "output_dir", "tfrecord_dir"),
    *_without_default(integer(0), Role.FREE, "buffer_size", "parallel_io_threads"),
    *_without_default(number(0), Role.FREE, "weight_norm_clip"),
)

KEYS = (*_MODEL, *_PIPELINE, *_OPTIMISATION, *_DATA, *_IPU_ONLY, *UNUSED)
