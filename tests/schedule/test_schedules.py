import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipestages.errors import UserError
from pipestages.schedule import Costs, PipelineSchedule, Schedule, ScheduleError, build_schedule, simulate, validate
from tests.schedule.strategies import layouts


def v_mapping(p):
    return [*range(p), *reversed(range(p))]


@settings(max_examples=300)
@given(layouts(), st.integers(1, 12), st.booleans())
def test_every_rule_is_valid_for_any_mapping_and_count(layout, count, training):
    schedule, mapping = layout
    built = build_schedule(schedule, mapping, count, training)
    validate(built)
    assert (built.count, built.trains, built.stage_devices) == (count, training, dict(enumerate(mapping)))


# Name: the mapping, then the bubble and each device's stash as the papers give them. A device's F, B and W take 6 each.
FORMULAS = {
    "Sequential": (range, lambda p, m: (p - 1) * m * 18, lambda d, p, m: 1),
    "GPipe": (range, lambda p, m: (p - 1) * 18, lambda d, p, m: m),
    "Grouped": (range, lambda p, m: (p - 1) * 18, lambda d, p, m: 2 * (p - d) - 1),
    "Interleaved": (range, lambda p, m: (p - 1) * 18, lambda d, p, m: p - d),
    "ZeroBubble": (range, lambda p, m: (p - 1) * 6, lambda d, p, m: p),
    "Looped": (lambda p: [*range(p)] * 2, lambda p, m: (p - 1) * 9, lambda d, p, m: p + (p - 1 - 2 * d) / 2),
    "Looped thrice": (lambda p: [*range(p)] * 3, lambda p, m: (p - 1) * 6, lambda d, p, m: p + (p - 1 - 2 * d) / 3),
    "ZeroBubbleV": (v_mapping, lambda p, m: (p - 1) * 3, lambda d, p, m: p),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_bubble_and_stash_equal_the_formulas(name):
    mapping, bubble, stash = FORMULAS[name]
    for p, m in [(p, rounds * p) for p in range(1, 17) for rounds in (2, 3)]:
        chunks = len(mapping(p)) // p
        result = simulate(build_schedule(name.split()[0], mapping(p), m), Costs(*[6 / chunks] * 3))
        assert result.bubble == bubble(p, m)
        assert [held / chunks for held in result.device_stash] == pytest.approx([stash(d, p, m) for d in range(p)])


def test_every_schedule_has_a_formula():
    assert set(FORMULAS) >= set(PipelineSchedule.__members__)


def test_only_gpipe_runs_the_last_stage_ahead_of_its_backward_passes():
    built_in = ["Grouped", "Interleaved", "Sequential", "GPipe", "ZeroBubble", "Looped", "ZeroBubbleV"]
    assert [name for name in built_in if not PipelineSchedule[name].backward_follows_forward] == ["GPipe"]


@pytest.mark.parametrize("name, later", [("Interleaved", ()), ("Looped", (0, 1, 2)), ("ZeroBubbleV", (2, 1, 0))])
def test_a_schedule_says_where_its_second_round_goes(name, later):
    assert PipelineSchedule[name].second_round(range(3)) == later


def test_a_mapping_that_is_no_v_is_refused():
    with pytest.raises(ScheduleError, match=r"ZeroBubbleV needs .* device_mapping is \[0, 1, 0, 1\]"):
        build_schedule("ZeroBubbleV", [0, 1, 0, 1], 4)


def test_a_short_last_group_of_virtual_stages_does_not_deadlock():
    validate(build_schedule("Looped", [*range(5)] * 2, 7))


@given(layouts(), st.integers(1, 6))
def test_the_text_form_reads_back(layout, m):
    built = build_schedule(*layout, m)
    assert Schedule.parse(str(built).lower().replace(" ", ", ").replace("\n", "\r\n\r\n")) == built


@pytest.mark.parametrize(
    "name, first_device",
    [
        ("Sequential", "F0 BW0 F1 BW1 F2 BW2 F3 BW3"),
        ("gpipe", "F0 F1 F2 F3 BW0 BW1 BW2 BW3"),
        ("GROUPED", "F0 F1 F2 BW0 F3 BW1 BW2 BW3"),
        ("Interleaved", "F0 F1 BW0 F2 BW1 F3 BW2 BW3"),
        ("zerobubble", "F0 F1 B0 W0 F2 B1 W1 F3 B2 W2 B3 W3"),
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
