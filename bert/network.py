"""`build_network`: the whole model as one pipeline op, for programs that run their own loop."""

import dataclasses
from typing import Any, Mapping, Optional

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
    bert_config: Optional[BertConfig] = None,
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
        bert_config: the architecture. None takes it from `opts`.
        opts: config keys, such as the content of one of Graphcore's JSON files.
        learning_rate: a number or a float32 scalar tensor; needed only for training.
        is_training: false leaves out dropout and the optimizer.
    """
    from bert.program import program  # Loads TensorFlow, which `import bert` must not.

    if is_training and learning_rate is None:
        raise UserError("build_network needs a learning_rate to train. For inference, pass is_training=False.")
    architecture = {} if bert_config is None else dataclasses.asdict(bert_config)
    config = resolve(Config.parse(KEYS, opts or {}, architecture))
    if config["pipeline_splits"]:
        raise UserError("build_network cannot plan its cuts. Give pipeline_stages, or use compose.auto_plan.")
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
        **built.options,
    )
