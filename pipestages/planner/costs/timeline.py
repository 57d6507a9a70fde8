"""The timeline of one traced step of the engine: when each op and action ran."""

import re
from collections import defaultdict
from typing import Any, Dict, List, Mapping, NamedTuple, Optional, Tuple

import numpy as np

from pipestages.schedule import Action, Kind
from pipestages.tfcompat import tf

_SEGMENT = re.compile(r"/stage_(\d+)/(F|BW|B|W)[\d_]*/")
_CALL = re.compile(r" = (\w+)\((.*)\)$", re.DOTALL)
_STEERING = ("Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond")
_WAITING = ("QueueDequeueV2", "IteratorGetNext")

Span = Tuple[float, float]


class Node(NamedTuple):
    """An op of one stage and pass, with a span for each micro-batch."""

    stage: int
    kind: Kind
    waits: bool
    spans: List[Span]


class Timeline:
    """Runs one step with TensorFlow's tracing on. Times are in seconds from its start.

    Attributes:
        nodes: the stages' ops.
        shapes: the shapes of their outputs, by the name of the traced tensor that each is a copy of.
        element_shapes: the shapes of a micro-batch's tensors.
        end: when the step ended.
    """

    def __init__(self, session: tf.Session, step: Any, feed: Optional[Mapping[Any, Any]], micro_batches: int) -> None:
        metadata = tf.RunMetadata()
        session.run(step, feed, tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE), metadata)
        runs: Dict[str, List[Any]] = defaultdict(list)
        for device in metadata.step_stats.dev_stats:
            for stats in device.node_stats:
                runs[stats.node_name].append(stats)
        zero = min(stats.all_start_nanos for all_stats in runs.values() for stats in all_stats)
        spans = {name: sorted(_span(stats, zero) for stats in all_stats) for name, all_stats in runs.items()}
        self.end = max(one[-1][1] for one in spans.values())
        calls = {name: _call(all_stats[0]) for name, all_stats in runs.items()}
        feeds = [runs[name][0] for name, (op_type, _) in calls.items() if op_type == "IteratorGetNext"]
        self.element_shapes = [_shape(output) for stats in feeds[:1] for output in stats.output]
        self.nodes: List[Node] = []
        self.shapes: Dict[str, List[int]] = {}
        for name, segment in _segments(calls).items():
            if len(spans[name]) == micro_batches and calls[name][0] not in _STEERING and "/switch_" not in name:
                stage, kind = segment.groups()
                self.nodes.append(Node(int(stage), Kind(kind), calls[name][0] in _WAITING, spans[name]))
                for output in runs[name][0].output:
                    self.shapes[f"{name[segment.end() :]}:{output.slot}"] = _shape(output)

    def actions(self) -> Dict[Action, Span]:
        """When each action had its inputs and began, and when it ended."""
        work: Dict[Action, List[Span]] = defaultdict(list)
        waits: Dict[Action, List[Span]] = defaultdict(list)
        for node in self.nodes:
            for micro_batch, span in enumerate(node.spans):
                (waits if node.waits else work)[Action(node.stage, node.kind, micro_batch)].append(span)
        return {action: _extent(sorted(spans), waits[action]) for action, spans in work.items()}


def _extent(work: List[Span], waits: List[Span]) -> Span:
    """A few ops run before the inputs arrive. An input that is fetched after most of the work held nothing up."""
    done = np.cumsum(np.diff(work))
    halfway = work[int(np.searchsorted(done, done[-1] / 2))][0]
    return max([work[0][0]] + [end for _, end in waits if end <= halfway]), max(end for _, end in work)


def _span(stats: Any, zero: int) -> Span:
    start = stats.all_start_nanos - zero
    return start / 1e9, (start + stats.all_end_rel_nanos) / 1e9


def _shape(output: Any) -> List[int]:
    return [dimension.size for dimension in output.tensor_description.shape.dim]


def _call(stats: Any) -> Tuple[str, List[str]]:
    """An op's type, and the names of the ops that feed it."""
    call = _CALL.search(stats.timeline_label)
    return (call.group(1), re.findall(r"[^,\s^:]+", call.group(2))) if call else ("", [])


def _segments(calls: Mapping[str, Tuple[str, List[str]]]) -> Dict[str, Any]:
    """The segment in each op's name. A cluster that XLA compiled has lost its name, and takes a neighbour's."""
    named: Dict[str, Any] = {name: _SEGMENT.search(name) for name in calls}
    segments = {name: segment for name, segment in named.items() if segment}
    for name, (op_type, inputs) in calls.items():
        if op_type in ("_XlaRun", "XlaLaunch") and name not in segments:
            segments.update((name, named[source]) for source in inputs if named.get(source))
        for source in inputs:
            if named[name] and source in calls and calls[source][0] in ("_XlaRun", "XlaLaunch"):
                segments[source] = named[name]
    return segments
