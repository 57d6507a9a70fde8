"""`build_network`: the whole model as one pipeline op, for programs that run their own loop."""

import dataclasses
from typing import TYPE_CHECKING, Any, Dict, Mapping, Optional, Union

import pipestages as ps
from bert.config import BertConfig
from bert.keys import KEYS, PRETRAINING
from bert.settings import resolve
from pipestages.config.checked import pipeline_settings
from pipestages.config.mapping import build_for_script
from pipestages.errors import UserError
from pipestages.run import Config, Mode

if TYPE_CHECKING:
    from pipestages.tfcompat import tf

Architecture = Union[BertConfig, Mapping[str, Any], None]


def build_network(
    infeed: "ps.InfeedQueue",
    outfeed: "ps.OutfeedQueue",
    iterations_per_step: int = 1,
    bert_config: Architecture = None,
    opts: Optional[Mapping[str, Any]] = None,
    learning_rate: Union[float, "tf.Tensor", None] = None,
    is_training: bool = True,
) -> "tf.Operation":
    """Builds BERT or GroupBERT in the default graph, and returns the op that runs its pipeline.

    Args:
        infeed: an `InfeedQueue` of micro-batches: dicts with the fields that `bert.data` gives for the task.
        outfeed: an `OutfeedQueue`. Training enqueues a list for each step, summed over its micro-batches: the loss,
            in pre-training then mlm_loss, nsp_loss, mlm_acc and nsp_acc, and last the learning rate. Inference
            enqueues a dict for each micro-batch, with one row per example.
        iterations_per_step: how many weight updates, or rounds of inference, one run of the op makes.
        bert_config: the architecture, or a mapping of its keys. It overrides `opts`; None leaves it to them.
        opts: config keys, such as the content of one of Graphcore's JSON files. They mean what they do on the command
            line. Those for the data, the rate and the loop are reported once, and an unknown one is refused.
        learning_rate: a number or a float32 scalar tensor; needed only for training.
        is_training: false leaves out dropout and the optimizer.

    Example:
        >>> import pipestages as ps
        >>> import bert.data
        >>> config = bert.BertConfig(100, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
        >>> examples = bert.data.generated("glue", bert.data.Shape(seq_length=16, vocab_size=100), count=8)
        >>> infeed, outfeed = ps.InfeedQueue(examples.train_data(micro_batch_size=2)), ps.OutfeedQueue()
        >>> opts = {"task": "GLUE", "seq_length": 16, "gradient_accumulation_count": 2}
        >>> step = bert.build_network(infeed, outfeed, bert_config=config, opts=opts, is_training=False)
        >>> sorted(outfeed.dequeue())
        ['logits']
    """
    from bert.program import pipeline_parts  # It loads TensorFlow, which `import bert` must not.

    if is_training and learning_rate is None:
        raise UserError("build_network needs a learning_rate to train. For inference, pass is_training=False.")
    config = resolve(Config.parse(KEYS, opts or {}, _architecture(bert_config)))
    pipeline_settings(KEYS, opts or {})  # For its report: `resolve` needs init_checkpoint and micro_batch_size too.
    inference = Mode.EVAL if config["task"] == PRETRAINING else Mode.PREDICT
    model, _, _ = pipeline_parts(config, Mode.TRAIN if is_training else inference, learning_rate)
    return build_for_script(
        config, **model, repeat_count=iterations_per_step, infeed_queue=infeed, outfeed_queue=outfeed
    )


def _architecture(bert_config: Architecture) -> Dict[str, Any]:
    if isinstance(bert_config, BertConfig):  # Left unset, this activation would follow the conventions of `opts`.
        activation = bert_config.feed_forward_act or bert_config.hidden_act
        return {**dataclasses.asdict(bert_config), "feed_forward_act": activation}
    if not isinstance(bert_config, (Mapping, type(None))):
        raise UserError(f"bert_config must be a bert.BertConfig or a mapping, not a {type(bert_config).__name__}.")
    return dict(bert_config or {})
