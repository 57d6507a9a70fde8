"""`build_network`: the whole model as one pipeline op, for programs that run their own loop."""

import dataclasses
import enum
from typing import Any, Dict, Mapping, Optional, Union

import pipestages as ps
from bert.config import BertConfig
from bert.keys import KEYS, PRETRAINING
from bert.settings import resolve
from pipestages.errors import UserError
from pipestages.run import Config, Mode


def build_network(
    infeed: Any,
    outfeed: Any,
    iterations_per_step: int = 1,
    bert_config: Union[BertConfig, Mapping[str, Any], None] = None,
    opts: Optional[Mapping[str, Any]] = None,
    learning_rate: Any = None,
    is_training: bool = True,
) -> Any:
    """Builds BERT or GroupBERT in the default graph, and returns the op that runs its pipeline.

    Args:
        infeed: an `InfeedQueue` of micro-batches: dicts with the fields that `bert.data` gives for the task.
        outfeed: an `OutfeedQueue`. Training enqueues a list for each step, summed over its micro-batches: the loss,
            in pre-training then mlm_loss, nsp_loss, mlm_acc and nsp_acc, and last the learning rate. Inference
            enqueues a dict for each micro-batch, with one row per example.
        iterations_per_step: how many weight updates, or rounds of inference, one run of the op makes.
        bert_config: the architecture, or a mapping of its keys. It overrides `opts`.
        opts: config keys, such as the content of one of Graphcore's JSON files.
        learning_rate: a number or a float32 scalar tensor; needed only for training.
        is_training: false leaves out dropout and the optimizer.
    """
    from bert.program import program  # These load TensorFlow, which `import bert` must not.
    from pipestages.run.runner import prepare_backend

    if is_training and learning_rate is None:
        raise UserError("build_network needs a learning_rate to train. For inference, pass is_training=False.")
    named = {name: value.name if isinstance(value, enum.Enum) else value for name, value in (opts or {}).items()}
    config = resolve(Config.parse(KEYS, named, _architecture(bert_config)))
    if config["pipeline_splits"]:
        raise UserError("build_network cannot plan its cuts. Give pipeline_stages, or use compose.auto_plan.")
    prepare_backend(config)
    inference = Mode.EVAL if config["task"] == PRETRAINING else Mode.PREDICT
    built = program(config, Mode.TRAIN if is_training else inference, learning_rate)
    return ps.pipeline(
        built.stages,
        gradient_accumulation_count=config["gradient_accumulation_count"],
        repeat_count=iterations_per_step,
        inputs=list(built.inputs),
        infeed_queue=infeed,
        outfeed_queue=outfeed,
        optimizer_function=built.optimizer_function,
        device_mapping=built.device_mapping,
        pipeline_schedule=ps.PipelineSchedule.parse(config["pipeline_schedule"]),
        recompute=is_training and config["enable_recomputation"],
        merge_weight_gradients=config["merge_weight_gradients"] if is_training else 1,
        precision=ps.PrecisionPolicy.parse(config["precision_policy"]),
        **built.options,
    )


def _architecture(bert_config: Any) -> Dict[str, Any]:
    if isinstance(bert_config, BertConfig):  # Left unset, this activation would follow the conventions of `opts`.
        activation = bert_config.feed_forward_act or bert_config.hidden_act
        return {**dataclasses.asdict(bert_config), "feed_forward_act": activation}
    if not isinstance(bert_config, (Mapping, type(None))):
        raise UserError(f"bert_config must be a bert.BertConfig or a mapping, not a {type(bert_config).__name__}.")
    return dict(bert_config or {})
