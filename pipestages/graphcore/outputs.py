"""The keywords that say what is outfed. Where a release lacks one, the host does its work as it dequeues."""

import functools
from typing import Any, Dict, Sequence

from pipestages.core.options import OutfeedMode
from pipestages.core.spec import PipelineSpec, chosen_dtype
from pipestages.errors import UserError
from pipestages.graphcore import sdk
from pipestages.graphcore.feeds import Outfeed
from pipestages.graphcore.sums import sums_on_device
from pipestages.tfcompat import nest, tf


def output_keywords(spec: PipelineSpec, device_ordinal: int) -> Dict[str, Any]:
    outputs = spec.outputs
    queue = outputs.queue and outputs.queue.native
    keywords: Dict[str, Any] = {"outfeed_loss": outputs.loss_only or None}
    if outputs.mask and sdk.takes("pipeline", "outfeed_mask"):
        keywords["outfeed_mask"] = list(outputs.mask)
    elif outputs.mask and all(outputs.mask):
        # The release insists on outfeeding something. It gets a queue of one entry, which nobody reads.
        unread = Outfeed(OutfeedMode.LAST, device_ordinal)
        return {"outfeed_loss": True, "outfeed_queue": unread.for_replicas(spec.replicas)}
    elif outputs.mask and queue:
        queue.finish_with(functools.partial(_unmasked, outputs.mask))
    if sums_on_device(spec):
        keywords.update(accumulate_outfeed=True, accumulate_outfeed_dtype=outputs.accumulation_dtype)
    elif outputs.accumulate and not isinstance(spec.count, int):
        raise UserError(
            "On IPUs, the host does the sums for an accumulate_outfeed_dtype other than float32, and it cannot follow "
            "a tensor as gradient_accumulation_count. Give a number, or sum in float32 or in each output's own dtype."
        )
    elif outputs.accumulate:
        count = spec.count * spec.batch_serialization_iterations
        queue.finish_with(
            functools.partial(nest.map_structure, lambda e: _summed(e, count, outputs.accumulation_dtype))
        )
    return {**keywords, "outfeed_queue": queue and queue.for_replicas(spec.replicas)}


def _unmasked(mask: Sequence[bool], entries: Sequence[Any]) -> Any:
    return [entry for entry, hidden in zip(entries, mask) if not hidden]


def _summed(entries: tf.Tensor, count: int, dtype: Any) -> tf.Tensor:
    shape = tf.shape(entries)
    by_step = tf.reshape(entries, tf.concat([[shape[0] // count, count], shape[1:]], 0))
    return tf.reduce_sum(tf.cast(by_step, chosen_dtype(dtype, entries)), axis=1)
