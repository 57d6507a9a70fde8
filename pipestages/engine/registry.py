"""The record, in each graph, of the pipelines that the engine has built there."""

from dataclasses import dataclass
from typing import List, Optional

from pipestages.core.spec import PipelineSpec
from pipestages.engine.analyse.dataflow import Dataflow
from pipestages.engine.devices.placement import Placement
from pipestages.engine.lower.randomness import StepCounter
from pipestages.engine.partition.segments import Partition
from pipestages.engine.tuning.sessions import SessionNeeds
from pipestages.tfcompat import tf

_KEY = ("pipestages", "pipelines")  # a key that is no string stays out of saved graphs


@dataclass(frozen=True)
class BuiltPipeline:
    op: tf.Operation
    spec: PipelineSpec
    flow: Dataflow
    partition: Partition
    placement: Placement
    needs: SessionNeeds
    step_counter: StepCounter


def register(built: BuiltPipeline) -> None:
    built.op.graph.add_to_collection(_KEY, built)


def built_pipelines(graph: tf.Graph) -> List[BuiltPipeline]:
    return graph.get_collection(_KEY)


def find_built(op: tf.Operation) -> Optional[BuiltPipeline]:
    """The pipeline that `op` runs, if the engine built it."""
    return next((built for built in built_pipelines(op.graph) if built.op is op), None)
