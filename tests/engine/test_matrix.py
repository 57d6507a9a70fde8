"""The central test: every feature under every schedule leaves each variable as a plain loop would."""

import functools
import itertools
from dataclasses import replace

import pytest

from pipestages.schedule import PipelineSchedule, Schedule
from pipestages.tfcompat import tf
from tests.engine import models
from tests.engine.harness import OPTIMIZERS, Case, assert_same, run_pipelined, run_plain

# A schedule of the user's own, which mixes B and W with BW.
SPLIT = Schedule.parse(
    """
    0F0 0F1 0F2 0B0 0W0 0F3 0B1 0W1 0B2 0W2 0B3 0W3
    1F0 1F1 1B0 1F2 1B1 1W0 1F3 1B2 1W1 1B3 1W2 1W3
    2F0 2B0 2F1 2B1 2F2 2B2 2W0 2W1 2W2 2F3 2BW3
    """
)
CPUS = ["/CPU:0", "/CPU:1", "/CPU:2"]

# Each layout also varies the reduction and the options.
LAYOUTS = {
    "grouped": {"options": {"pipeline_schedule": "Grouped", "devices": CPUS}},
    "interleaved": {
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

# Each is a way to run any layout.
KERNELS = {
    "default": None,
    "compiled": "xla=all matmul=transposed in_flight=1",
    "compiled_in_flight": "xla=all in_flight=3",
    "mixed_in_flight": "xla=elementwise matmul=batched in_flight=3",
}

# The models take these rounds in turn, and the rest of the product is marked `exhaustive`. Each round has both
# optimizers, replicas, a device with two stages, B apart from W, runs with and without recomputation, and each action
# as one compiled function.
ROUNDS = [
    [("interleaved", "adam", "compiled"), ("v_replicas", "sgd", "default"), ("grouped", "sgd", "mixed_in_flight")],
    [("looped", "adam", "default"), ("zero_bubble", "sgd", "mixed_in_flight"), ("gpipe_replicas", "sgd", "compiled")],
    [("v_replicas", "adam", "compiled"), ("sequential", "sgd", "default"), ("looped", "sgd", "compiled_in_flight")],
    [
        ("zero_bubble", "adam", "compiled"),
        ("interleaved", "sgd", "mixed_in_flight"),
        ("gpipe_replicas", "sgd", "default"),
    ],
]


def cells():
    for model, chosen in zip(models.FEATURES, itertools.cycle(ROUNDS)):
        for cell in itertools.product(LAYOUTS, OPTIMIZERS, KERNELS):
            yield pytest.param(model, *cell, marks=[] if cell in chosen else [pytest.mark.exhaustive])


@functools.lru_cache(maxsize=None)
def expected(model, optimizer="sgd", reduction="sum", replicas=1, count=4):
    return run_plain(Case(model, count, optimizer=optimizer, reduction=reduction, replicas=replicas))


@pytest.mark.parametrize("model, layout, optimizer, kernels", list(cells()))
def test_every_variable_equals_the_plain_loop(model, layout, optimizer, kernels, monkeypatch):
    monkeypatch.setattr("pipestages.engine.kernels.compiler.WORTH_FUSING", 1)  # these models' tensors are tiny
    case = Case(model, optimizer=optimizer, **LAYOUTS[layout])
    case.options = {**case.options, "kernels": KERNELS[kernels]}
    assert_same(run_pipelined(case), expected(model, optimizer, case.reduction, case.replicas))


def test_every_schedule_is_in_a_round():
    schedules = {LAYOUTS[layout]["options"]["pipeline_schedule"] for layout, *_ in itertools.chain(*ROUNDS)}
    assert schedules == set(PipelineSchedule.__members__)


@pytest.mark.parametrize("model", [models.tied_embedding, models.batch_norm, models.loop])
def test_compiled_segments_equal_the_plain_loop(model):
    assert_same(run_pipelined(Case(model, options={"jit": True, "recompute": True})), expected(model))


@pytest.mark.thorough
def test_schedules_and_recomputation_give_identical_bits():
    layouts = [{"pipeline_schedule": name} for name in (*PipelineSchedule, SPLIT)]
    first = run_pipelined(Case(models.tied_embedding, options={"jit": False}))
    for options in layouts + [{"recompute": True}, {"device_mapping": [1, 0, 1]}]:
        assert_same(run_pipelined(Case(models.tied_embedding, options={**options, "jit": False})), first, exactly=True)


def five_stages():
    first, middle, last = models.tied_embedding()
    return [first, lambda *values: values, middle, lambda h, ids: (h * 2, ids), last]


@pytest.mark.parametrize(
    "schedule, count",
    [(name, 7) for name in ("Grouped", "Interleaved", "ZeroBubble", "Looped", "ZeroBubbleV")]
    + [(name, 1) for name in ("Grouped", "ZeroBubbleV")]
    + [pytest.param(name, 1, marks=pytest.mark.exhaustive) for name in ("Interleaved", "ZeroBubble", "Looped")],
)
def test_any_count_on_a_mapping_that_returns_to_the_first_device(schedule, count):
    case = Case(five_stages, count=count, options={"pipeline_schedule": schedule, "device_mapping": [0, 1, 2, 3, 0]})
    assert_same(run_pipelined(case), expected(five_stages, count=count))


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
