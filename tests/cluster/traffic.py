"""Reads from TensorFlow's own trace of a run which ops ran where, and which tensors crossed between devices."""

import re
from collections import Counter

from pipestages.tfcompat import tf


class TracedRun:
    """
    Attributes:
        nodes: those of the graphs that the devices ran.
        crossings: how often a tensor went each way, by (source, target, shape). Mere signals are left out.
    """

    def __init__(self, session, op, feed=None):
        options = tf.RunOptions(output_partition_graphs=True, trace_level=tf.RunOptions.FULL_TRACE)
        metadata = tf.RunMetadata()
        tf.Session.run(session, op, feed, options, metadata)
        self.nodes = [node for graph in metadata.partition_graphs for node in graph.node]
        made = _tensors_made(metadata.step_stats)
        self.crossings = Counter()
        for node in self.nodes:
            if node.op in ("_Send", "_HostSend") and not node.attr["client_terminated"].b:
                source, target = (node.attr[end].s.decode() for end in ("send_device", "recv_device"))
                maker, _, slot = node.input[0].partition(":")
                for tensor in made.get((source, maker, int(slot or 0)), []):
                    shape = tuple(dimension.size for dimension in tensor.shape.dim)
                    if tensor.dtype != tf.bool.as_datatype_enum and 0 not in shape:
                        self.crossings[number_of(source), number_of(target), shape] += 1

    def devices_of(self, *op_types):
        return {number_of(node.device) for node in self.nodes if node.op in op_types}


def number_of(device):
    """Tests use either the workers of a cluster or the CPU devices of one process."""
    return max(map(int, re.findall(r"(?:task|CPU):(\d+)", device)))


def _tensors_made(step_stats):
    made = {}
    for device in step_stats.dev_stats:
        for node in device.node_stats:
            for output in node.output:
                made.setdefault((device.device, node.node_name, output.slot), []).append(output.tensor_description)
    return made
