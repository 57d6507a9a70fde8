"""The lowered loops keep the schedule's order, overlap, stay small, and sit on their devices."""

import functools
import os
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipestages as ps
from pipestages import tfcompat
from pipestages.engine.lower.tables import pack_rows
from pipestages.engine.partition.segments import SegmentKey
from pipestages.schedule import PipelineSchedule, build_schedule
from pipestages.tfcompat import tf
from tests.engine.harness import counting, dense, run_once, same, scalar, sgd, started
from tests.schedule.strategies import layouts


def watched(stage, notify):
    """A stage that calls `notify` with the name of each action as it runs. BW shows as B and then W."""

    def call(kind, x):
        return tf.reshape(tf.py_func(lambda x: notify(f"{stage}{kind}{int(x)}") or x, [x], tf.float32), [])

    def on_the_way_back(kind, value, x):
        def identity(value, x):
            return tf.identity(value), lambda gradient: (gradient + 0 * call(kind, x + 0 * gradient), None)

        return tf.custom_gradient(identity)(value, x)

    def function(x, h=0.0):
        own = on_the_way_back("W", scalar(f"w{stage}") * x, x)
        return x, on_the_way_back("B", h + own + 0 * call("F", x), x)

    return function


@pytest.mark.parametrize("schedule", list(PipelineSchedule))
def test_each_device_keeps_the_schedules_order(schedule):
    log, mapping = [], [0, 1, 2, 0]
    stages = [watched(stage, log.append) for stage in range(4)]
    run_once(stages, 6, counting(), device_mapping=mapping, pipeline_schedule=schedule, optimizer_function=sgd())
    for device, actions in enumerate(build_schedule(schedule, mapping, 6).devices):
        found = [name for name in log if mapping[int(name[0])] == device]
        expected = [f"{stage}{letter}{number}" for stage, kind, number in actions for letter in kind.name]
        # No stage waits for the first one's B, so all of its backward pass is W.
        assert [name for name in found if name[:2] != "0B"] == [name for name in expected if name[:2] != "0B"]


def test_stages_run_at_the_same_time():
    meeting = threading.Barrier(2, timeout=120)

    def meet(name):
        if name in ("0F1", "1F0"):
            meeting.wait()

    run_once([watched(0, meet), watched(1, meet)], 2, counting(), optimizer_function=sgd())
    assert not meeting.broken


@pytest.mark.parametrize("options", [{}, {"optimizer_function": sgd()}], ids=["inference", "training"])
def test_a_stage_with_nothing_to_wait_for_does_not_run_away(options):
    log = []

    def note(stage, x):
        return tf.reshape(tf.py_func(lambda x: log.append(stage) or x, [x], tf.float32), [])

    slow = lambda x: note(-1, x + 0 * tf.reduce_sum(tf.tanh(tf.fill([300000], x)))) * scalar()  # noqa: E731
    run_once([lambda x: note(1, x), slow], 40, counting(), **options)
    assert np.cumsum(log).max() <= 6


@given(layouts(), st.integers(1, 9))
def test_a_tables_rows_spell_out_the_schedule(layout, count):
    for actions in filter(None, build_schedule(*layout, count).devices):
        slots = sorted({SegmentKey(*action[:2]) for action in actions}, key=lambda key: key.rank)
        assert [slots[column][:2] for column in np.nonzero(pack_rows(actions, slots, 1))[1]] == [a[:2] for a in actions]


@settings(max_examples=8)
@given(st.data())
def test_any_cut_of_any_wiring_gives_the_uncut_update(data):
    sources = [data.draw(st.tuples(st.integers(0, n), st.integers(0, n), st.sampled_from("abc"))) for n in range(6)]
    schedule, mapping = data.draw(layouts(2, 4, devices=3))
    cuts = sorted(data.draw(st.permutations(range(1, 6)))[: len(mapping) - 1])

    def layers(start, end, *values):
        for left, right, name in sources[start:end]:
            values += (tf.sin(values[left] + scalar(name)) * tf.cos(values[right]),)
        return values

    stages = [lambda *values, a=a, b=b: layers(a, b, *values) for a, b in zip([0] + cuts, cuts + [6])]
    options = {"device_mapping": mapping, "pipeline_schedule": schedule, "recompute": data.draw(st.booleans())}
    with tf.Graph().as_default():
        _, variables = run_once(stages, 3, counting(), optimizer_function=sgd(), **options)
    with tf.Graph().as_default():
        loss = tf.reduce_sum(layers(0, 6, tf.range(3.0))[-1])
        step = tf.train.GradientDescentOptimizer(1.0).minimize(loss)
        with started() as session:
            session.run(step)
            assert variables == pytest.approx(session.run({v.op.name: v for v in tf.global_variables()}), abs=1e-5)


def chain(x):
    for layer in range(4):
        x = ps.recomputation_checkpoint(x) if layer == 2 else x
        x = dense(f"layer{layer}", x)
    return x


@pytest.mark.parametrize(
    "options, stashed",
    [
        ({}, 6),
        ({"recompute": True}, 1),
        ({"recompute": True, "recomputation_mode": "RecomputeAndBackpropagateInterleaved"}, 2),
        ({"recompute": True, "pipeline_schedule": "Sequential"}, 2),
    ],
)
def test_recomputation_stashes_only_inputs_and_checkpoints(graph, options, stashed):
    infeed = ps.InfeedQueue(tf.data.Dataset.from_tensors(tf.ones([3, 4])))
    ps.pipeline(
        [chain, tf.reduce_sum], 4, infeed_queue=infeed, optimizer_function=sgd(), outfeed_mask=[True], **options
    )
    assert [len(op.inputs) for op in graph.get_operations() if op.type == "Stage" and "stage_0" in op.name] == [stashed]


def test_the_graph_does_not_grow_with_the_counts():
    def size(count):
        with tf.Graph().as_default() as graph:
            ps.pipeline(
                [lambda x: scalar() * x, same],
                count,
                repeat_count=count,
                infeed_queue=counting(),
                optimizer_function=sgd(),
                outfeed_mask=[True],
            )
            assert not [op for op in graph.get_operations() if "PyFunc" in op.type]
            return graph.as_graph_def().ByteSize()

    assert size(2048) < 1.001 * size(16)


def test_variables_slots_accumulators_and_ops_sit_on_their_stages_device(graph):
    infeed = ps.InfeedQueue(tf.data.Dataset.from_tensors(tf.ones([3, 4])).repeat())
    stages = [lambda x: dense("first", x), lambda x: tf.reduce_sum(dense("second", x))]
    function = lambda loss: ps.OptimizerFunctionOutput(tf.train.MomentumOptimizer(0.1, 0.9), loss)  # noqa: E731
    op = ps.pipeline(
        stages, 2, infeed_queue=infeed, optimizer_function=function, outfeed_mask=[True], devices=["/cpu:1", "/CPU:2"]
    )
    metadata = tf.RunMetadata()
    with started(infeed) as session:
        session.run(op, options=tf.RunOptions(output_partition_graphs=True), run_metadata=metadata)
    nodes = [node for part in metadata.partition_graphs for node in part.node]
    for stage, name in enumerate(["first", "second"]):
        own = [
            n
            for n in nodes
            if (n.op == "VarHandleOp" and n.name.startswith(name))
            or (f"stage_{stage}" in n.name and ("MatMul" in n.op or "AssignAdd" in n.op))
        ]
        assert len(own) >= 8 and {node.device[-5:] for node in own} == {f"CPU:{stage + 1}"}


def test_each_function_is_called_once_and_pipelines_share_variables_and_the_infeed():
    calls, infeed, outfeed = [], counting(), ps.OutfeedQueue()

    def stage(x):
        calls.append(x)
        return scalar() * x

    train = ps.pipeline([stage, same], 3, infeed_queue=infeed, optimizer_function=sgd(), outfeed_mask=[True])
    predict = ps.pipeline([stage, same], 2, infeed_queue=infeed, outfeed_queue=outfeed)
    with started(infeed) as session:
        session.run(train)
        session.run(predict)
        assert (session.run(outfeed.dequeue())[0].tolist(), len(calls), train.outputs) == ([-6, -8], 2, [])


def test_devices_that_outnumber_the_cores_overlap_while_they_wait_in_python():
    devices = min(os.cpu_count(), 8) + 2
    meeting = threading.Barrier(devices)

    def stage(number, x):
        def meet(value):
            if value == devices - 1 - number:  # the micro-batch that this stage has when the pipeline is full
                meeting.wait(60)
            return value

        return tf.reshape(tfcompat.pure_call(meet, [x], x.dtype), [])

    with tf.Graph().as_default():
        results, _ = run_once([functools.partial(stage, number) for number in range(devices)], devices, counting())
    assert list(results[0]) == list(range(devices))
