"""`python -m benchmarks.planner`: the automatic cut against cuts found by trying, on two devices."""

import argparse
import contextlib
import random
import statistics
import sys
import time
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Sequence, Tuple

import numpy as np

import pipestages as ps
from benchmarks.reporting import print_table
from pipestages import compose
from pipestages.planner.search.best_plan import find_plan
from pipestages.planner.search.plans import LayerCost, Limits, Plan, Profile, predict
from pipestages.run import Mode
from pipestages.run.job import load_model
from pipestages.run.runner import Runner, fresh_graph
from pipestages.run.saved_plan import TRIAL_RATE, ensure_plan
from pipestages.schedule import PipelineSchedule
from pipestages.tfcompat import tf

COUNT = 8
AUTO = {"pipeline_splits": "auto", "shards": 2, "generated_data": True, "gradient_accumulation_count": COUNT}
BERT_MINI = {
    "model": "bert",
    "task": "pretraining",
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "intermediate_size": 1024,
    "seq_length": 128,
    "vocab_size": 30522,
    "micro_batch_size": 4,
    "optimizer": "adamw",
}
RESNET_20 = {"model": "resnet", "model_size": 20, "dataset": "cifar-10", "micro_batch_size": 16}
_DISTINCT = 0.03  # two cuts count as one unless they move this share of the work

Step = Callable[[], Any]


class Subject(NamedTuple):
    """`start` builds a plan, and gives the function that runs one step of it."""

    profile: Profile
    plan: Plan
    start: Callable[[Plan], Step]


def _from_config(settings: Dict[str, Any], sessions: contextlib.ExitStack) -> Subject:
    model = load_model(settings, AUTO)
    profile = ensure_plan(model)
    assert profile is not None and model.plan is not None

    def start(plan: Plan) -> Step:
        model.plan = plan
        with fresh_graph(model.config):
            runner = Runner(model, Mode.TRAIN)
            runner.build(model.train_data(0))
            session = _session(runner.initializer, sessions)
        return lambda: runner.call(session, TRIAL_RATE)

    return Subject(profile, model.plan, start)


def _unet(sessions: contextlib.ExitStack) -> Subject:
    from examples import unet

    draw, side = np.random.RandomState(0).rand, unet.TILE + 2 * unet.MARGIN
    batch = draw(8, side, side, 1).astype("float32"), draw(8, unet.TILE, unet.TILE, 1).round().astype("float32")
    network = unet.pipelined_unet().network(*batch)
    training = compose.Training(tf.train.AdamOptimizer, learning_rate=None)

    def start(plan: Plan) -> Step:
        with tf.Graph().as_default():
            infeed, outfeed = ps.InfeedQueue(tf.data.Dataset.from_tensors(batch).repeat()), ps.OutfeedQueue()
            arguments = compose.pipeline_arguments(network, compose.Assignment(plan.stages, plan.devices), training)
            arguments.update(plan.options, infeed_queue=infeed, outfeed_queue=outfeed)
            with tf.control_dependencies([ps.pipeline(gradient_accumulation_count=COUNT, **arguments)]):
                losses = outfeed.dequeue()
            session = _session(infeed.initializer, sessions)
        return lambda: session.run(losses)

    profile = compose.profile_layers(lambda: (network, training, tf.data.Dataset.from_tensors(batch).repeat()), 2)
    return Subject(profile, find_plan(profile, COUNT, Limits(2)), start)


def _session(initializer: Any, sessions: contextlib.ExitStack) -> Any:
    session = sessions.enter_context(contextlib.closing(ps.Session()))
    session.run([tf.global_variables_initializer(), tf.local_variables_initializer(), initializer])
    return session


SUBJECTS: Dict[str, Callable[[contextlib.ExitStack], Subject]] = {
    "bert-mini": lambda sessions: _from_config(BERT_MINI, sessions),
    "resnet-20": lambda sessions: _from_config(RESNET_20, sessions),
    "unet": _unet,
}


def _cut(profile: Profile, place: int, schedule: PipelineSchedule) -> Plan:
    names = tuple(layer.name for layer in profile.layers)
    return Plan((names[:place], names[place:]), (0, 1), schedule, (False, False))


def _rivals(profile: Profile, automatic: Plan, neighbours: int) -> Iterator[Plan]:
    """The automatic cut under each schedule that the search may overlap, and the nearest cuts on each side of it."""
    work = np.cumsum([0] + [layer.forward + layer.backward for layer in profile.layers])
    place = min(len(automatic.stages[0]), len(profile.layers) - 1)
    yield from (_cut(profile, place, PipelineSchedule[name]) for name in ("Interleaved", "Grouped", "ZeroBubble"))
    for others in (range(place - 1, 0, -1), range(place + 1, len(profile.layers))):
        tried = [place]
        for other in others:
            if len(tried) <= neighbours and abs(work[other] - work[tried[-1]]) > _DISTINCT * work[-1]:
                tried.append(other)
                yield _cut(profile, other, automatic.schedule)


def _seconds(step: Step, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    return (time.perf_counter() - start) / repeats


def _rounds(steps: Dict[Plan, Step], rounds: int, seconds: float) -> Dict[Plan, List[float]]:
    """Each plan's step time in each round. The plans take turns, and each round starts with another."""
    for step in steps.values():
        _seconds(step, 2)
    plans, times = list(steps), {plan: [] for plan in steps}  # type: List[Plan], Dict[Plan, List[float]]
    repeats = max(round(seconds / _seconds(steps[plans[0]], 1)), 1)
    for number in range(rounds):
        for plan in plans[number % len(plans) :] + plans[: number % len(plans)]:
            times[plan].append(_seconds(steps[plan], repeats))
    return times


def _spread(values: Sequence[float], digits: int) -> str:
    return "{:.{n}f} ({:.{n}f} to {:.{n}f})".format(statistics.median(values), min(values), max(values), n=digits)


def _title(plan: Plan) -> str:
    return f"{plan.stages[-1][0] if len(plan.stages) > 1 else 'no cut'}, {plan.schedule.name}"


def compare(name: str, rounds: int, seconds: float, neighbours: int) -> Tuple[str, ...]:
    """The model's row of the table. Each plan's times go to standard error."""
    with contextlib.ExitStack() as sessions:
        profile, automatic, start = SUBJECTS[name](sessions)
        even = _cut(profile, len(profile.layers) // 2, PipelineSchedule.Interleaved)
        plans = dict.fromkeys([automatic, even, *_rivals(profile, automatic, neighbours)])
        times = _rounds({plan: start(plan) for plan in plans}, rounds, seconds)
    predicted = {plan: predict(profile, plan, COUNT).step_time for plan in plans}
    milliseconds = {plan: _spread([1e3 * value for value in times[plan]], 0) for plan in plans}
    for plan in plans:
        figures = f"{1e3 * predicted[plan]:.0f} ms predicted, {milliseconds[plan]} measured"
        print(f"{name}, cut before {_title(plan)}: {figures}", file=sys.stderr)
    best = min((plan for plan in plans if plan != automatic), key=lambda plan: statistics.median(times[plan]))
    gains = [_spread(np.divide(times[plan], times[automatic]).tolist(), 2) for plan in (best, even)]
    error = predicted[automatic] / statistics.median(times[automatic]) - 1
    return (
        name,
        _title(automatic),
        f"{1e3 * predicted[automatic]:.0f} ({error:+.0%})",
        milliseconds[automatic],
        *gains,
    )


def search_seconds(count: int) -> float:
    """The slowest of five searches over 200 layers of random costs, for 16 devices."""
    draw = random.Random(0).uniform

    def layer(index: int) -> LayerCost:
        return LayerCost(str(index), draw(0.5, 1.5), draw(1, 3), weight_gradient=draw(0.5, 1))

    profiles = [Profile(tuple(map(layer, range(200)))) for _ in range(5)]
    return max(_seconds(lambda: find_plan(profile, count, Limits(16)), 1) for profile in profiles)  # noqa: B023


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planner", description=__doc__)
    parser.add_argument("--models", nargs="*", choices=SUBJECTS, default=list(SUBJECTS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each plan in each round")
    parser.add_argument("--neighbours", type=int, default=3, help="cuts to try on each side of the automatic one")
    arguments = parser.parse_args()
    header = ("Model", "Cut before", "Predicted ms", "Measured ms", "Against the best other", "Against an even split")
    rows = [compare(name, arguments.rounds, arguments.seconds, arguments.neighbours) for name in arguments.models]
    print_table(header, rows)
    print(f"A search over 200 layers on 16 devices, with a count of 64, takes up to {search_seconds(64):.2f} s.")


if __name__ == "__main__":
    main()
