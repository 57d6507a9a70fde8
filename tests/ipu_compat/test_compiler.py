"""What a compiled computation does without returning it. XLA itself is the oracle where it can be."""

import pytest
from numpy.testing import assert_allclose

from pipestages.tfcompat import tf
from tests.ipu_compat.programs import (
    RATE,
    compiled,
    configure,
    counting,
    descent,
    first,
    last,
    pairs,
    plain_training,
    started,
)


def count_to_three(step):
    def body(index):
        with tf.control_dependencies(step()):
            return index + 1

    return tf.while_loop(lambda index: index < 3, body, [0])


UNRETURNED = {
    "write": (lambda v: v.assign_add(1.0), 3),
    "update": (lambda v: tf.train.GradientDescentOptimizer(0.25).minimize(v * v), 0.25),
    "loop": (lambda v: count_to_three(lambda: [v.assign_add(1.0)]), 7),
    "branch": (lambda v: tf.cond(v < 2, lambda: v.assign_add(5.0), lambda: v.assign_sub(1.0)), 5),
    "dropped in a loop": (lambda v: count_to_three(lambda: [v.assign_add(1.0)][:0]), 1),
}


def after_two_runs(compile, statement):
    with tf.Graph().as_default():
        variable = tf.get_variable("v", initializer=1.0, use_resource=True)
        result = compile(lambda: [statement(variable), tf.constant(0.0)][1])
        with started() as session:
            session.run(result)
            session.run(result)
            return session.run(variable)


@pytest.mark.parametrize("name", UNRETURNED)
def test_writes_run_as_they_do_under_xla(ipu, name):
    statement, expected = UNRETURNED[name]
    assert after_two_runs(lambda function: compiled(ipu, function), statement) == expected
    assert after_two_runs(tf.xla.experimental.compile, statement) == expected


@pytest.mark.parametrize("replicas", [1, pytest.param(2, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("form", ["pipeline", "loop", "pipeline in a loop"])
def test_a_pipeline_or_a_loop_trains_without_being_returned(ipu, form, replicas):
    configure(ipu, replicas * (1 if form == "loop" else 2))
    infeed, outfeed = ipu.ipu_infeed_queue.IPUInfeedQueue(pairs()), ipu.ipu_outfeed_queue.IPUOutfeedQueue()
    update = descent(ipu, wrap=ipu.optimizers.CrossReplicaOptimizer)

    def pipeline():
        queues = {"infeed_queue": infeed, "outfeed_queue": outfeed}
        return ipu.pipelining_ops.pipeline([first, last], 4, optimizer_function=update, **queues)

    def body(x, y):
        accumulating = ipu.optimizers.CrossReplicaGradientAccumulationOptimizerV2
        return accumulating(tf.train.GradientDescentOptimizer(RATE), 4).minimize(last(*first(x, y)))

    forms = {
        "pipeline": pipeline,
        "loop": lambda: ipu.loops.repeat(4, body, infeed_queue=infeed),
        "pipeline in a loop": lambda: ipu.loops.repeat(1, pipeline),
    }
    op, session = compiled(ipu, lambda: [forms[form]()][:0]), started(infeed)
    session.run(op)
    session.run(op)
    assert_allclose(session.run(tf.trainable_variables()), plain_training(2, 4, replicas)[0], rtol=1e-5)


def test_an_enqueue_runs_without_being_returned(ipu):
    infeed, outfeed = ipu.ipu_infeed_queue.IPUInfeedQueue(counting()), ipu.ipu_outfeed_queue.IPUOutfeedQueue()

    def program():
        outfeed.enqueue(ipu.loops.repeat(2, lambda total, x: total + x, 0.0, infeed))

    op, session = compiled(ipu, program), started(infeed)
    session.run(op)
    session.run(op)
    assert session.run(outfeed.dequeue()).tolist() == [1, 5]


def test_what_only_sets_a_variable_up_is_no_part_of_a_run(ipu, tmp_path):
    saved = tf.get_variable("saved", initializer=5.0, use_resource=True)
    checkpoint, made = tf.train.Saver().save(started(), str(tmp_path / "saved")), []

    def program():
        made.extend([tf.get_variable("a", []), tf.Variable(1.0, collections=[], use_resource=True)])
        tf.train.init_from_checkpoint(checkpoint, {"saved": made[0]})
        saved.assign(tf.placeholder(tf.float32, []))  # as Keras makes for set_weights
        tf.train.Saver(made)
        return [variable.assign_add(1.0) for variable in made]

    results, session = compiled(ipu, program), started()
    session.run(made[1].initializer)
    assert [session.run(results) for _ in range(2)] == [[6, 2], [7, 3]]
