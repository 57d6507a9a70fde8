import pytest

from pipestages.base.failures import RunFailed
from pipestages.core.kernels import Kernels
from pipestages.planner.search.plans import Plan
from pipestages.run import Mode
from pipestages.run.job import load_model
from pipestages.run.runner import Runner, fresh_graph
from pipestages.schedule import PipelineSchedule
from pipestages.tfcompat import tf

PLANNED = {"model": "tests.planner.model:Lopsided", "pipeline_splits": "auto", "device_memory": "1GB"}


@pytest.mark.parametrize(
    "kernels, expected",
    [(None, "in_flight=1"), ("threads=3", "in_flight=1 threads=3"), ("in_flight=2", "in_flight=2")],
)
def test_a_plan_under_device_memory_keeps_one_micro_batch_in_flight_unless_told_otherwise(kernels, expected):
    model = load_model(PLANNED, {"kernels": kernels})
    stages = (("embed", "light"), ("heavy", "project"))
    model.plan = Plan(stages, (0, 1), PipelineSchedule.Interleaved, (False, False))
    with fresh_graph(model.config):
        assert Runner(model, Mode.TRAIN).options["kernels"] == Kernels.parse(expected)


def test_a_lack_of_memory_names_the_stage_of_its_op_in_any_session():
    with pytest.raises(RunFailed, match=r"Out of memory in stage 3 \(OOM"), fresh_graph({"seed": 0}):
        raise tf.errors.ResourceExhaustedError(None, tf.no_op("pipeline/stage_3/op"), "OOM when allocating a tensor")
