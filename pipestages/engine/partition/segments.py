"""`Partition`: a pipeline's segments, and the tensors that pass between them."""

from dataclasses import dataclass, field
from typing import Dict, List, NamedTuple, Tuple

from pipestages.engine.trace.gradients import Gradient, Term
from pipestages.engine.trace.marks import Enqueue
from pipestages.schedule import Kind
from pipestages.tfcompat import tf


class SegmentKey(NamedTuple):
    """Names a segment. A stage's F, B or W has several parts only where cross-replica ops cut it."""

    stage: int
    kind: Kind
    part: int = 0

    @property
    def rank(self) -> Tuple[int, int, int, int]:
        """Sorts segments in the order in which one micro-batch passes through them."""
        if self.kind is Kind.F:
            return (0, self.stage, 0, self.part)
        return (1, -self.stage, int(self.kind is Kind.W), self.part)

    def __str__(self) -> str:
        return f"stage_{self.stage}/{self.kind.value}{self.part or ''}"


@dataclass(frozen=True, eq=False)
class PartialGradient:
    """The terms of one gradient that one stage adds to one accumulator: all dense, or all sparse."""

    gradient: Gradient
    stage: int
    terms: Tuple[Term, ...]


@dataclass
class Segment:
    """What one action runs.

    Attributes:
        ops: the traced ops to copy, in order.
        gates: for recomputed ops, the gradient op that they wait for, so that they are redone no sooner than needed.
        partials, enqueues: what it accumulates and outfeeds.
        merged: products that it takes for several micro-batches at once, and so are not among `ops`.
        extras: further tensors that it must have at hand.
        latest: tensors of which the update reads the last micro-batch's value.
        joins: the cross-replica ops that start the next part, whose inputs this part hands in.
    """

    key: SegmentKey
    ops: List[tf.Operation] = field(default_factory=list)
    gates: Dict[tf.Operation, tf.Operation] = field(default_factory=dict)
    partials: List[PartialGradient] = field(default_factory=list)
    enqueues: List[Enqueue] = field(default_factory=list)
    merged: Dict[tf.Operation, PartialGradient] = field(default_factory=dict)
    extras: List[tf.Tensor] = field(default_factory=list)
    latest: List[tf.Tensor] = field(default_factory=list)
    joins: List[tf.Operation] = field(default_factory=list)

    def results(self) -> List[tf.Tensor]:
        """The tensors that leave the segment other than through links."""
        tensors = [
            tensor for partial in self.partials for term in partial.terms for tensor in term if tensor is not None
        ]
        tensors += [tensor for enqueue in self.enqueues for tensor in enqueue.tensors]
        return tensors + self.extras + self.latest + [op.inputs[0] for op in self.joins]


@dataclass(frozen=True)
class Partition:
    """`links` holds the tensors that go from one segment to another; an empty link only orders the two."""

    segments: Dict[SegmentKey, Segment]
    links: Dict[Tuple[SegmentKey, SegmentKey], List[tf.Tensor]]

    @property
    def joins_replicas(self) -> bool:
        return any(segment.joins for segment in self.segments.values())

    def parts(self, stage: int, kind: Kind) -> List[SegmentKey]:
        return [key for key in self.segments if key[:2] == (stage, kind)]
