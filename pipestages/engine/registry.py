"""What each graph remembers of the pipelines that the engine built in it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, List, Optional

from pipestages.engine.sessions import Demand
from pipestages.tfcompat import tf

if TYPE_CHECKING:
    from pipestages.engine.dataflow import Dataflow
    from pipestages.engine.placement import Placement
    from pipestages.engine.randomness import StepCounter
    from pipestages.engine.segments import Program
    from pipestages.engine.storage import Lock
    from pipestages.spec import PipelineSpec

_KEY = ("pipestages", "pipelines")  # a key that is no string stays out of saved graphs


@dataclass(frozen=True)
class BuiltPipeline:
    op: tf.Operation
    spec: "PipelineSpec"
    flow: "Dataflow"
    program: "Program"
    placement: "Placement"
    demand: Demand
    step_counter: "StepCounter"
    lock: "Lock"


def register(built: BuiltPipeline) -> None:
    built.op.graph.add_to_collection(_KEY, built)


def built_pipelines(graph: tf.Graph) -> List[BuiltPipeline]:
    return graph.get_collection(_KEY)


def find_built(op: tf.Operation) -> Optional[BuiltPipeline]:
    """The pipeline that `op` runs, if the engine built it."""
    return next((built for built in built_pipelines(op.graph) if built.op is op), None)
