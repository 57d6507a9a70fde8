"""Random models, cut at random, leave each variable as a plain loop would, under every schedule."""

from dataclasses import replace
from random import Random

import pytest

from pipestages.schedule import PipelineSchedule
from tests.engine.harness import OPTIMIZERS, Case, assert_same, run_pipelined, run_plain
from tests.engine.random_models import random_model

SCHEDULES = list(PipelineSchedule)


def compare(seed, schedules):
    """A case takes a second, so seeds are listed: hypothesis would spend so few draws on near copies of one case."""
    random = Random(seed)
    model = random_model(random)
    stages = range(len(model.cuts) + 1)
    options = {
        "device_mapping": random.choice([list(stages), [random.randrange(3) for _ in stages]]),
        "recompute": [random.random() < 0.4 for _ in stages],
        "kernels": f"xla=none in_flight={random.choice([1, 3])}",
    }
    uncut = Case(
        model._replace(cuts=[]).stages,
        count=random.randint(1, 6),
        optimizer=random.choice(list(OPTIMIZERS)),
        reduction=random.choice(["sum", "mean", "running_mean"]),
        replicas=random.choice([1, 1, 2]),
    )
    expected = run_plain(uncut)
    for schedule in schedules:
        case = replace(uncut, model=model.stages, options={**options, "pipeline_schedule": schedule})
        print(case)  # shown if it fails
        assert_same(run_pipelined(case), expected)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(4, 200))])
def test_one_schedule_equals_the_plain_loop(seed):
    compare(seed, [SCHEDULES[seed % len(SCHEDULES)]])


@pytest.mark.thorough
@pytest.mark.parametrize(
    "seed", [1000, 1001, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(1002, 1006))]
)
def test_every_schedule_equals_the_plain_loop(seed):
    compare(seed, SCHEDULES)
