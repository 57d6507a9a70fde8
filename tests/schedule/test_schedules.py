import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipestages.errors import UserError
from pipestages.schedule import Costs, PipelineSchedule, Schedule, ScheduleError, build_schedule, simulate, validate

schedules = st.sampled_from(list(PipelineSchedule))
mappings = st.lists(st.integers(0, 4), min_size=1, max_size=8)


@given(schedules, mappings, st.integers(1, 12), st.booleans())
def test_every_rule_is_valid_for_any_mapping_and_count(schedule, mapping, count, training):
    built = build_schedule(schedule, mapping, count, training)
    validate(built)
    assert (built.count, built.trains, built.stage_devices) == (count, training, dict(enumerate(mapping)))


@given(schedules, st.integers(1, 16), st.integers(0, 8))
def test_bubble_and_stash_equal_the_formulas(schedule, p, extra):
    m, total = 2 * p + extra, 6
    result = simulate(build_schedule(schedule, range(p), m), Costs(2, 2, 2))
    stash = {
        "Sequential": lambda d: 1,
        "GPipe": lambda d: m,
        "Grouped": lambda d: 2 * (p - d) - 1,
        "Interleaved": lambda d: p - d,
    }
    assert result.bubble == (p - 1) * total * (m if schedule is PipelineSchedule.Sequential else 1)
    assert result.stash == tuple(stash[schedule.name](d) for d in range(p))


@given(schedules, mappings, st.integers(1, 6))
def test_the_text_form_reads_back(schedule, mapping, m):
    built = build_schedule(schedule, mapping, m)
    assert Schedule.parse(str(built).lower().replace(" ", ", ").replace("\n", "\r\n\r\n")) == built


@pytest.mark.parametrize(
    "name, first_device",
    [
        ("Sequential", "F0 BW0 F1 BW1 F2 BW2 F3 BW3"),
        ("gpipe", "F0 F1 F2 F3 BW0 BW1 BW2 BW3"),
        ("GROUPED", "F0 F1 F2 BW0 F3 BW1 BW2 BW3"),
        ("Interleaved", "F0 F1 BW0 F2 BW1 F3 BW2 BW3"),
    ],
)
def test_orders_for_two_devices(name, first_device):
    assert " ".join(str(action)[1:] for action in build_schedule(name, [0, 1], 4).devices[0]) == first_device


def test_neighbours_on_one_device_stash_as_one_stage():
    assert simulate(build_schedule("Interleaved", [0, 0, 1, 1], 8)).stash == (2, 2, 1, 1)


def test_the_slowest_stage_sets_the_rate():
    assert simulate(build_schedule("Interleaved", [0, 1], 10), [Costs(1, 1, 1), Costs(2, 2, 2)]).step_time == 63


@pytest.mark.parametrize(
    "text, message",
    [
        ("0F0 0BW0 0F1 0BW1\n1F0 1F1 1BW0 1BW1", r"deadlocks:\n  device 0, action 1 \(0F0 \[0BW0\] .*waits for 1B0"),
        ("0F0 0W0 0B0", r"\[0W0\].* waits for 0B0"),
        ("0F0 0B0", "missing 0W0"),
        ("0F0 0F1\n1F0", "missing 1F1"),
        ("0F0 0F0", "0F0 is repeated on device 0, action 1"),
        ("0F1 0F0", "0F1 comes too early"),
        ("0F0\n0BW0", "Stage 0 is on device 1 and also on device 0"),
        ("", "no actions"),
    ],
)
def test_the_validator_names_the_fault(text, message):
    with pytest.raises(ScheduleError, match=message):
        validate(Schedule.parse(text))


def test_a_wrong_name_lists_the_choices():
    with pytest.raises(UserError, match="Grouped, Interleaved, Sequential, GPipe.* Did you mean 'Interleaved'"):
        PipelineSchedule.parse("interleave")


def test_members_print_as_the_vendors_do():
    assert [str(PipelineSchedule.Grouped), f"{PipelineSchedule.Sequential}"] == [
        "PipelineSchedule.Grouped",
        "PipelineSchedule.Sequential",
    ]
    assert PipelineSchedule.Interleaved == 1


def test_schedules_need_no_tensorflow():
    subprocess.run(
        [sys.executable, "-c", "import sys, pipestages.schedule; assert 'tensorflow' not in sys.modules"], check=True
    )
