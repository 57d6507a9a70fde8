import math
import subprocess
import sys
from pathlib import Path

import pytest

from pipestages.errors import UserError
from pipestages.optim import rates

BERT = {"base_learning_rate": "1e-2", "warmup": 10}


@pytest.mark.parametrize(
    "opts, expected",
    [
        ({}, {0: 1e-7, 5: 5e-3, 10: 1e-2, 11: 1e-2 * 88 / 90, 99: 1e-7, 200: 1e-7}),
        ({"warmup": 0.2}, {10: 5e-3, 20: 1e-2, 59: 5e-3}),
        ({"warmup": 0}, {0: 0.99e-2}),
        ({"warmup": 1000}, {99: 0.99e-3}),
        ({"lr_power": [0.5, 1]}, {5: 1e-2 * math.sqrt(0.5), 55: (1e-2 - 1e-7) / 2 + 1e-7}),
        ({"lr_power": 2}, {5: 2.5e-3, 55: (1e-2 - 1e-7) / 4 + 1e-7}),
        ({"lr_schedule": "cosine_decay"}, {0: 1e-7, 5: 5e-3, 40: 7.5e-3, 100: 1e-7}),
        ({"lr_schedule": "custom", "lr_schedule_by_step": {"0": 1, "10": 3, "2": 2}}, {1: 1, 2: 2, 9: 2, 50: 3}),
        (
            {"lr_schedule": "natural_exponential", "decay_rate": 0.5, "decay_steps": 20},
            {5: 5e-3, 29: 1e-2, 30: 1e-2 * math.exp(-0.5), 50: 1e-2 / math.e},
        ),
    ],
)
def test_bert(opts, expected):
    schedule = rates.bert_schedule(dict(BERT, **opts), 100)
    assert {step: schedule(step) for step in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    "opts, expected",
    [
        ({"learning_rate_schedule": [0.5, 0.75]}, {0: 0, 5: 1, 49: 2, 50: 0.2, 75: 0.02}),
        ({"learning_rate_schedule": "0.3,0.6", "learning_rate_decay": 0.5}, {30: 1, 60: 0.5}),
        ({"lr_schedule": "Cosine"}, {5: (1 + math.cos(math.pi / 20)) / 2, 50: 1, 100: 0}),
        ({"lr_schedule": "polynomial_decay_lr"}, {5: 1, 10: 2, 55: (2 - 2e-5) / 4 + 2e-5, 100: 2e-5}),
        ({"lr_schedule": "polynomial_decay_lr", "abs_end_learning_rate": 1}, {55: 1.25}),
        ({"lr_schedule": "exponential", "lr_drops": 4, "lr_decay_rate": 0.5}, {24: 2, 25: 1, 99: 0.25}),
    ],
)
def test_resnet(opts, expected):
    schedule = rates.resnet_schedule(opts, 2.0, 100, 10)
    assert {step: schedule(step) for step in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    "opts, message",
    [
        ({"lr_schedule": "cosine"}, "Did you mean 'cosine_decay'"),
        ({"base_learning_rate": None}, "needs base_learning_rate"),
        ({"base_learning_rate": "nan"}, "base_learning_rate must be"),
        ({"warmup": 2.5}, "warmup must be"),
        ({"lr_power": [1, 2, 3]}, "lr_power must be"),
        ({"lr_schedule": "custom", "lr_schedule_by_step": {"3": 1}}, "from step 0"),
    ],
)
def test_a_bad_key_is_named(opts, message):
    with pytest.raises(UserError, match=message):
        rates.bert_schedule(dict(BERT, **opts), 100)


def test_schedules_need_no_tensorflow():
    code = "import sys; from pipestages.optim import rates, DynamicScale; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=str(Path(__file__).parents[2]))
