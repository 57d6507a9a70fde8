"""The central test: every feature under every schedule leaves each variable as a plain loop would."""

import functools
from dataclasses import replace

import pytest

from pipestages.schedule import PipelineSchedule, Schedule
from pipestages.tfcompat import tf
from tests.engine import models
from tests.engine.harness import Case, assert_same, run_pipelined, run_plain

# A schedule of the user's own, which mixes B and W with BW.
SPLIT = Schedule.parse(
    """
    0F0 0F1 0F2 0B0 0W0 0F3 0B1 0W1 0B2 0W2 0B3 0W3
    1F0 1F1 1B0 1F2 1B1 1W0 1F3 1B2 1W1 1B3 1W2 1W3
    2F0 2B0 2F1 2B1 2F2 2B2 2W0 2W1 2W2 2F3 2BW3
    """
)
CPUS = ["/CPU:0", "/CPU:1", "/CPU:2"]

# Each layout also varies the rest, so that every feature meets every schedule, optimizer, reduction and option.
LAYOUTS = {
    "grouped": {"options": {"pipeline_schedule": "Grouped", "devices": CPUS}},
    "interleaved": {
        "optimizer": "adam",
        "reduction": "mean",
        "options": {"pipeline_schedule": "Interleaved", "device_mapping": [0, 1, 0], "recompute": True},
    },
    "sequential": {
        "reduction": "running_mean",
        "options": {"pipeline_schedule": "Sequential", "device_mapping": [0, 0, 0], "recompute": True},
    },
    "gpipe_replicas": {"replicas": 2, "reduction": "mean", "options": {"pipeline_schedule": "GPipe"}},
    "zero_bubble": {"options": {"pipeline_schedule": "ZeroBubble", "recompute": [False, True, False]}},
    "looped": {"options": {"pipeline_schedule": "Looped", "device_mapping": [0, 1, 0]}},
    "v_replicas": {
        "replicas": 2,
        "reduction": "mean",
        "options": {"pipeline_schedule": "ZeroBubbleV", "device_mapping": [0, 1, 0]},
    },
}


@functools.lru_cache(maxsize=None)
def expected(model, optimizer="sgd", reduction="sum", replicas=1):
    return run_plain(Case(model, optimizer=optimizer, reduction=reduction, replicas=replicas))


@pytest.mark.parametrize("model", models.FEATURES)
def test_every_variable_equals_the_plain_loop(model):
    for name, layout in LAYOUTS.items():
        print(name)
        case = Case(model, **layout)
        assert_same(run_pipelined(case), expected(model, case.optimizer, case.reduction, case.replicas))


def test_every_schedule_is_in_the_matrix():
    assert {layout["options"]["pipeline_schedule"] for layout in LAYOUTS.values()} == set(PipelineSchedule.__members__)


@pytest.mark.parametrize("model", [models.tied_embedding, models.batch_norm, models.loop])
def test_compiled_segments_equal_the_plain_loop(model):
    assert_same(run_pipelined(Case(model, options={"jit": True, "recompute": True})), expected(model))


def test_schedules_and_recomputation_give_identical_bits():
    layouts = [{"pipeline_schedule": name} for name in (*PipelineSchedule, SPLIT)]
    first = run_pipelined(Case(models.tied_embedding))
    for options in layouts + [{"recompute": True}, {"device_mapping": [1, 0, 1]}]:
        assert_same(run_pipelined(Case(models.tied_embedding, options=options)), first, exactly=True)


@pytest.mark.parametrize("count", [1, 7])
@pytest.mark.parametrize("schedule", ["Grouped", "Interleaved", "ZeroBubble", "Looped", "ZeroBubbleV"])
def test_any_count_on_a_mapping_that_returns_to_the_first_device(schedule, count):
    def model():
        first, middle, last = models.tied_embedding()
        return [first, lambda *values: values, middle, lambda h, ids: (h * 2, ids), last]

    case = Case(model, count=count, options={"pipeline_schedule": schedule, "device_mapping": [0, 1, 2, 3, 0]})
    assert_same(run_pipelined(case), run_plain(case))


def test_one_stage():
    first, middle, last = models.batch_norm()
    case = Case(lambda: [lambda **element: last(*middle(*first(**element)))])
    assert_same(run_pipelined(case), expected(models.batch_norm))


def test_a_plain_session_with_one_thread_gives_the_same():
    config = tf.ConfigProto(inter_op_parallelism_threads=1, use_per_session_threads=True)
    result = run_pipelined(Case(models.batch_norm), functools.partial(tf.Session, config=config))
    assert_same(result, expected(models.batch_norm))


def test_the_comparison_can_fail():
    with pytest.raises(AssertionError):
        assert_same(run_pipelined(replace(Case(models.plain), reduction="mean")), expected(models.plain))
