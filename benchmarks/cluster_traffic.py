"""Reads from TensorFlow's partitioned graphs which tensors cross between devices, and in which loop."""

import re
from typing import Any, Dict, List, NamedTuple, Sequence

from pipestages.tfcompat import tf


class Transfer(NamedTuple):
    """`loop` is the innermost: "step" for once a step, "" for once a run, and any other for each of its turns.

    `sender` is the node that makes the tensor. That of a mere signal is a constant without elements.
    """

    sender: Any
    source: str
    target: str
    loop: str

    @property
    def tensor(self) -> str:
        return self.sender.name


def partitions(session: tf.Session, op: Any) -> List[tf.GraphDef]:
    """Run `op`, and return what each device ran."""
    metadata = tf.RunMetadata()
    tf.Session.run(session, op, options=tf.RunOptions(output_partition_graphs=True), run_metadata=metadata)
    return list(metadata.partition_graphs)


def transfers(graphs: Sequence[tf.GraphDef]) -> List[Transfer]:
    found = []
    for graph in graphs:
        nodes = {node.name: node for node in graph.node}
        loops = _loops(graph)
        for node in graph.node:
            if node.op in ("_Send", "_HostSend") and not node.attr["client_terminated"].b:
                ends = [node.attr[name].s.decode() for name in ("send_device", "recv_device")]
                found.append(Transfer(nodes[_name(node.input[0])], *ends, loops[node.name]))
    return found


def _name(reference: str) -> str:
    return reference.lstrip("^").split(":")[0]


def _loops(graph: tf.GraphDef) -> Dict[str, str]:
    users: Dict[str, List[Any]] = {node.name: [] for node in graph.node}
    for node in graph.node:
        for reference in node.input:
            users[_name(reference)].append(node)
    frames, pending = {}, [(node, ()) for node in graph.node if not node.input]
    while pending:
        node, frame = pending.pop()
        if node.name not in frames:
            frame += (node.attr["frame_name"].s.decode(),) if node.op in ("Enter", "RefEnter") else ()
            frames[node.name] = frame
            pending += [(user, frame[:-1] if node.op == "Exit" else frame) for user in users[node.name]]
    return {name: _kind(frame[-1]) if frame else "" for name, frame in frames.items()}


def _kind(frame: str) -> str:
    return re.sub(r"(_\d+)?(/while_context)?$", "", frame).rpartition("/")[2]
