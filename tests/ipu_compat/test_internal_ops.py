"""`internal_ops`, the logging hook, the benchmarks, host embeddings and `libpvti`."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from pipestages.tfcompat import tf
from tests.ipu_compat.programs import Program, compiled, configure, counting, descent, identity, started


def test_the_counter_is_the_micro_batchs_index_in_each_stage(ipu):
    def numbered(*earlier):
        return (*earlier, ipu.internal_ops.remap(ipu.internal_ops.get_current_iteration_counter()))

    program = Program(ipu, [numbered] * 2, 2, repeat_count=2, batch_serialization_iterations=2)
    assert_array_equal(program.run().results(), [[0, 1, 2, 3] * 2] * 2)
    with pytest.raises(ValueError, match="in a pipeline's stage"):
        numbered()


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_fifo_delays_each_replicas_values_across_runs(ipu, replicas):
    configure(ipu, replicas)
    infeed, outfeed = ipu.ipu_infeed_queue.IPUInfeedQueue(counting()), ipu.ipu_outfeed_queue.IPUOutfeedQueue()

    def body(x):
        return outfeed.enqueue([ipu.internal_ops.fifo(x + 1, 2), ipu.internal_ops.get_current_iteration_counter()])

    op, session = compiled(ipu, lambda: ipu.loops.repeat(3, body, infeed_queue=infeed)), started(infeed)
    for _ in range(2):
        session.run(op)
    delayed, indices = session.run(outfeed.dequeue())
    assert_array_equal(delayed.ravel(), [0] * 2 * replicas + list(range(1, 4 * replicas + 1)))
    assert_array_equal(indices.ravel(), np.repeat([0, 1, 2] * 2, replicas))


def test_print_tensor(ipu, capfd):
    tf.Session().run(compiled(ipu, lambda x: ipu.internal_ops.print_tensor(x * 2, "doubled"), np.array([1, 2])))
    assert "doubled: [2 4]" in capfd.readouterr().err


@pytest.mark.parametrize(
    "options, lines",
    [
        ({"every_n_iter": 2}, ["x = 1.0", "x = 5.0"]),
        ({"every_n_iter": 2, "at_end": True, "formatter": lambda values: f"{values['x']:.0f}"}, ["1", "5", "7"]),
        ({"at_end": True, "logging_mode": "ALL"}, ["x = [0. 1. 2. 3. 4. 5. 6. 7.]"]),
    ],
)
def test_the_logging_hook(ipu, monkeypatch, options, lines):
    kind, logged = ipu.ipu_session_run_hooks.IPULoggingTensorHook, []
    hook = kind(**{**options, "logging_mode": kind.LoggingMode[options.get("logging_mode", "LAST")]})
    with pytest.raises(RuntimeError, match="was not enqueued"):
        hook.begin()
    infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(counting())
    op = compiled(ipu, lambda: ipu.loops.repeat(2, lambda x: hook.log({"x": x}), infeed_queue=infeed))
    monkeypatch.setattr(tf.logging, "info", lambda pattern, text: logged.append(text))
    with tf.train.SingularMonitoredSession([hook], tf.train.Scaffold(local_init_op=infeed.initializer)) as session:
        for _ in range(4):
            session.run(op)
    assert logged == lines


def test_benchmarks_count_what_they_read(ipu):
    dataset = counting(6).map(lambda x: {"x": tf.fill([5], x), "text": "abc"})
    module, infeed = ipu.dataset_benchmark, ipu.ipu_infeed_queue.IPUInfeedQueue(dataset)
    ops = [module.dataset_benchmark(dataset, 2, 3), module.infeed_benchmark(infeed, 2, 3, print_stats=False)]
    for result in tf.Session().run(ops):
        epochs = json.loads(result[0].decode())["epochs"]
        assert [(epoch["elements_processed"], epoch["total_bytes_processed"]) for epoch in epochs] == [(3, 69)] * 2
        for epoch in epochs:
            rates = [epoch["elements_per_second"], epoch["bandwidth"] * 1e9]
            assert_allclose(np.multiply(rates, epoch["time_elapsed"]), [3, 69])
    with pytest.raises(tf.errors.InvalidArgumentError, match="ended after 6 of 8"):
        tf.Session().run(module.dataset_benchmark(dataset, 2, 4))


TABLE = np.arange(10, dtype="float32").reshape(5, 2)
IDS = np.random.RandomState(0).randint(0, 6, (8, 3)).astype("int32")  # a 5 is clipped


def host_table(ipu):
    spec = ipu.embedding_ops.HostEmbeddingOptimizerSpec(0.1)
    return ipu.embedding_ops.create_host_embedding("table", [5, 2], tf.float32, optimizer_spec=spec, initializer=TABLE)


def descended(replicas):
    table = TABLE.copy()
    for ids in IDS.clip(0, 4).reshape(-1, 3 * replicas):
        np.subtract.at(table, ids, 0.1 * table[ids])
    return table


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_host_embedding_descends_in_its_gradient(ipu, replicas):
    configure(ipu, replicas)
    embedding, infeed = host_table(ipu), ipu.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.from_tensor_slices(IDS))
    optimizer = ipu.optimizers.CrossReplicaOptimizer(tf.train.AdamOptimizer(9.0))

    def body(ids):
        return optimizer.minimize(tf.nn.l2_loss(embedding.lookup(ids)))

    op, session = compiled(ipu, lambda: ipu.loops.repeat(8 // replicas, body, infeed_queue=infeed)), started(infeed)
    with embedding.register(session):
        session.run(op)
    assert_allclose(session.run(embedding.get_embedding_tensor()), descended(replicas), rtol=1e-5)


def test_a_pipeline_reads_a_host_embedding_but_does_not_train_it(ipu):
    stages, dataset = [host_table(ipu).lookup, identity], tf.data.Dataset.from_tensor_slices(IDS)
    assert_array_equal(Program(ipu, stages, 8, dataset).run().results(), [TABLE[IDS.clip(0, 4)]])
    with tf.Graph().as_default(), pytest.raises(NotImplementedError, match="table cannot be trained in a pipeline"):
        lookup = host_table(ipu).lookup
        Program(ipu, [lookup, tf.nn.l2_loss], 4, inputs=[IDS], optimizer_function=descent(ipu))


def test_trace_marks_leave_the_program_as_it_is(ipu):
    import libpvti

    channel = libpvti.createTraceChannel("training")
    libpvti.Tracepoint.begin(channel, "all")
    with pytest.raises(KeyError), libpvti.Tracepoint(channel, "step"):
        raise KeyError(libpvti.instrument_fn(channel)(identity)(1))
    assert libpvti.instrument_fn(channel)(identity)(1, 2) == (1, 2)
