"""The search against brute force, which tries every plan on the simulator and shares no code with it."""

import itertools
import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipestages.errors import UserError
from pipestages.planner.search import descent
from pipestages.planner.search.best_plan import find_plan
from pipestages.planner.search.plans import Connection, LayerCost, Limits, Plan, Profile, predict
from pipestages.planner.search.replay import peak_counts
from pipestages.schedule import Costs, Kind, PipelineSchedule, build_schedule, simulate


def play(profile, plan, count):
    """The step time, and the memory of the fullest device."""
    by_name = {layer.name: layer for layer in profile.layers}
    stages = [[by_name[name] for name in names] for names in plan.stages]
    costs = []
    for stage, again in zip(stages, plan.recompute):
        f, b, w = map(sum, zip(*[(x.forward, x.backward, x.weight_gradient) for x in stage]))
        link = profile.connection or Connection(0, float("inf"))
        costs.append(Costs(f, b - w + again * f, w, stage[0].boundary / link.bandwidth, link.latency))
    schedule = build_schedule(plan.schedule, plan.devices, count)
    played, memory = simulate(schedule, costs), dict.fromkeys(plan.devices, 0)
    for index, (stage, device, held, again) in enumerate(zip(stages, plan.devices, played.stash, plan.recompute)):
        whole = in_backward(schedule, index) if again else held
        memory[device] += held * stage[0].boundary + sum(x.state + x.stash * whole for x in stage)
    return played.step_time, max(memory.values())


def in_backward(schedule, stage):
    changes = [{Kind.B: 1, Kind.W: -1}.get(action.kind, 0) for action in schedule.actions() if action.stage == stage]
    return max(1, *itertools.accumulate(changes))


def suits_ipus(profile, plan, count):
    homes = [device for names, device in zip(plan.stages, plan.devices) for _ in names]
    size, name = len(plan.stages), plan.schedule.name
    if (
        size < 2
        or name not in ("Grouped", "Interleaved", "Sequential")
        or (name == "Interleaved" and len(set(plan.devices)) < size)
    ):
        return False
    if count % {"Grouped": 2 * size, "Interleaved": size, "Sequential": 1}[name]:
        return False
    return all(len({homes[user] for user in tie}) == 1 for tie in profile.ties)


def two_rounds(schedule, size, layers):
    for count in range(2, size):
        if size == min(2 * count, layers):
            yield (*range(count), *schedule.second_round(range(size - count)))


def every_plan(profile, count, limits):
    names = [layer.name for layer in profile.layers]
    for size in range(1, len(names) + 1):
        for cuts, schedule in itertools.product(
            itertools.combinations(range(1, len(names)), size - 1), limits.schedules
        ):
            stages = tuple(tuple(names[i:j]) for i, j in zip((0, *cuts), (*cuts, len(names))))
            twice = bool(schedule.second_round([0])) and size > 1
            mappings = list(two_rounds(schedule, size, len(names))) if twice else [tuple(range(size))]
            if size > 2 and limits.for_ipus and any(min(tie) < cuts[-1] <= max(tie) for tie in profile.ties):
                mappings.append((*range(size - 1), 0))
            flags = list(itertools.product([False, True] if limits.memory else [False], repeat=size))
            for devices, recompute in itertools.product(mappings, flags):
                plan = Plan(stages, devices, schedule, recompute)
                if twice and len(set(zip(devices, recompute[:-1]))) > len(set(devices[:-1])):
                    continue  # a device's two stages recompute together
                if max(devices) < limits.devices and (not limits.for_ipus or suits_ipus(profile, plan, count)):
                    yield plan


def check(profile, count, limits):
    played = [play(profile, plan, count) for plan in every_plan(profile, count, limits)]
    fitting = [time for time, memory in played if memory <= (limits.memory or memory)]
    if not fitting:
        excess = played and min(memory for _, memory in played) - limits.memory
        with pytest.raises(UserError, match=f"which is {excess} B too much" if played else "No plan for . IPUs"):
            find_plan(profile, count, limits)
        return
    plan = find_plan(profile, count, limits)
    time, memory = play(profile, plan, count)
    assert (time, plan.gap) == (min(fitting), 0)
    assert memory <= (limits.memory or memory)
    assert not limits.for_ipus or suits_ipus(profile, plan, count)
    assert predict(profile, plan, count).step_time == time


def profiles(most_layers, tied=False):
    def build(rows, users):
        tie = tuple(sorted({user % len(rows) for user in users}))
        layers = tuple(LayerCost(str(i), f, b + w, *sizes, 0, w) for i, (f, b, w, *sizes) in enumerate(rows))
        return Profile(layers, ties=(tie,) if tied and len(tie) > 1 else ())

    row = st.tuples(*(st.integers(0, most) for most in (30, 20, 15, 9, 3, 5)))
    rows = st.integers(1, most_layers).flatmap(lambda size: st.lists(row, min_size=size, max_size=size))
    return st.builds(build, rows, st.lists(st.integers(0, 9), min_size=2, max_size=3))


SCHEDULES = st.sampled_from([(schedule,) for schedule in PipelineSchedule] + [Limits(1).schedules])
quickly = settings(max_examples=60, deadline=None, derandomize=True, database=None)


@quickly
@given(profiles(7), st.integers(1, 11), st.integers(2, 5), SCHEDULES)
def test_the_cuts_are_the_best(profile, count, devices, schedules):
    check(profile, count, Limits(devices, schedules=schedules))


@quickly
@given(profiles(5), st.integers(1, 7), st.integers(0, 40), st.sampled_from([1 / 32, 1 / 4]), SCHEDULES)
def test_the_cuts_are_the_best_where_transfers_take_time(profile, count, latency, bandwidth, schedules):
    check(replace(profile, connection=Connection(latency, bandwidth)), count, Limits(3, 40, schedules))


@pytest.mark.parametrize(
    "transfer, latency, expected", [(0, 5, 3 * 4 + 10 + 3), (4, 0, 1 + 4 * 4 + 1 + 2 * 1 + 4 * 4 + 2)]
)
def test_a_delay_overlaps_with_work_and_a_full_connection_does_not(transfer, latency, expected):
    """Under GPipe four micro-batches cross, and then their gradients cross back."""
    costs = Costs(1, 1, 1, transfer, latency)
    assert simulate(build_schedule("GPipe", [0, 1], 4), costs).step_time == expected


@quickly
@given(profiles(5), st.integers(1, 7), st.integers(2, 3), st.integers(5, 45), SCHEDULES)
def test_the_plan_is_the_best_that_fits_or_the_excess_is_the_least(profile, count, devices, memory, schedules):
    check(profile, count, Limits(devices, memory, schedules))


@quickly
@given(
    profiles(5, tied=True),
    st.sampled_from([3, 6, 8, 12]),
    st.integers(2, 3),
    st.none() | st.integers(15, 45),
    SCHEDULES,
)
def test_the_plan_is_the_best_that_keeps_tied_weights_together(profile, count, devices, memory, schedules):
    check(profile, count, Limits(devices, memory, schedules, for_ipus=True))


@quickly
@given(profiles(6), st.integers(1, 9), st.integers(2, 4))
def test_gpipe_never_beats_interleaved(profile, count, devices):
    plan = find_plan(profile, count, Limits(devices, schedules=(PipelineSchedule.Interleaved, PipelineSchedule.GPipe)))
    assert plan.schedule is PipelineSchedule.Interleaved


@pytest.mark.parametrize("schedule", PipelineSchedule)
def test_the_micro_batches_in_flight_are_the_simulators(schedule):
    for devices, count in itertools.product([[0], [0, 1, 2], [0, 0, 1, 1, 0]], [1, 3, 25]):
        built = build_schedule(schedule, devices, count)
        expected = [(held, in_backward(built, stage)) for stage, held in enumerate(simulate(built).stash)]
        assert peak_counts(schedule, devices, count) == expected


def random_profile(layers, seed=0):
    draw = random.Random(seed).uniform
    return Profile(tuple(LayerCost(str(i), draw(0.5, 1.5), draw(1, 3), 10, 1, 5) for i in range(layers)))


def test_a_large_search_is_exact_and_a_very_short_step_admits_that_it_is_not():
    assert find_plan(random_profile(200), 64, Limits(16)).gap == 0
    assert 0 < find_plan(random_profile(200), 4, Limits(16)).gap < 0.2


@pytest.mark.parametrize("name", ["ZeroBubble", "Looped", "ZeroBubbleV"])
@pytest.mark.parametrize("memory", [None, 190])
def test_a_search_that_cannot_simulate_all_cuts_fits_and_is_within_its_gap(monkeypatch, name, memory):
    layers = tuple(replace(layer, weight_gradient=layer.backward / 2) for layer in random_profile(16).layers)
    profile, limits = Profile(layers), Limits(3, memory, (PipelineSchedule[name],))
    best = find_plan(profile, 12, limits)
    monkeypatch.setattr(descent, "_MOST_SIMULATED", 0)
    plan = find_plan(profile, 12, limits)
    (time, used), least = play(profile, plan, 12), play(profile, best, 12)[0]
    assert best.gap == 0 < plan.gap and used <= (memory or used)
    assert time * (1 - plan.gap) <= least <= time < 1.1 * least
    with pytest.raises(UserError, match="too much"):
        find_plan(profile, 12, replace(limits, memory=20))


def test_a_long_step_is_extrapolated_from_its_steady_state():
    profile = random_profile(6)
    plan = find_plan(profile, 600, Limits(2))
    assert predict(profile, plan, 600).step_time == pytest.approx(play(profile, plan, 600)[0])


def test_a_tied_table_brings_the_last_stage_back_to_the_first_device():
    layers = tuple(LayerCost(name, 1, 2) for name in ["embed", "a", "b", "project"])
    plan = find_plan(Profile(layers, ties=((0, 3),)), 12, Limits(2, for_ipus=True))
    assert (plan.stages, plan.devices) == ((("embed",), ("a", "b"), ("project",)), (0, 1, 0))


def test_the_layer_that_is_too_large_is_named():
    layers = (LayerCost("small", 1, 1, state=10**6), LayerCost("table", 1, 1, stash=10**6, state=9 * 10**6))
    with pytest.raises(UserError, match="with table needs 10.0 MB, which is 2.0 MB too much: 9.0 MB of weights"):
        find_plan(Profile(layers), 4, Limits(2, memory=8e6))
