"""The vendor's optimizer wrappers, in its loops and pipelines, against a loop in NumPy."""

import numpy as np
import pytest

import ipu_compat
from pipestages.tfcompat import tf
from tests.ipu_compat.programs import compiled, started

DATA = np.random.RandomState(0).randn(48, 3).astype("float32")
START, RATE = np.array([1.0, -2.0, 0.5], "float32"), 0.1
INNER = {
    "sgd": lambda: tf.train.GradientDescentOptimizer(RATE),
    "momentum": lambda: tf.train.MomentumOptimizer(RATE, 0.9),
    "adam": lambda: tf.train.AdamOptimizer(RATE, epsilon=1e-3),
}
ADAM_STATE = ["weight/Adam", "weight/Adam_1", "beta1_power", "beta2_power"]


def loss_of(x):
    weight = tf.get_variable("weight", initializer=START)
    tf.get_variable("unused", initializer=0.0)
    return tf.reduce_sum(tf.square(tf.gather(weight, [0, 1, 2]) * x - 1)) / 2  # the gather makes the gradient sparse


def expected(inner, updates, count, replicas=1, reduce=np.sum, each=lambda gradient, weight: gradient):
    weight, m, v = START.astype("float64"), 0, 0
    for t, batch in enumerate(DATA[: updates * count * replicas].reshape(updates, count, replicas, 3), 1):
        gradient = reduce(each((weight * batch - 1) * batch, weight), 0).mean(0)
        if inner == "adam":
            m, v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
            weight = weight - RATE * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-3)
        else:
            m = gradient + (0.9 * m if inner == "momentum" else 0)
            weight = weight - RATE * m
    return weight


def train(ipu, program, ipus=1, runs=2, data=DATA):
    """The variables by name, after `program(infeed)` has been compiled and run."""
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = ipus
    config.configure_ipu_system()
    infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.from_tensor_slices(data))
    with ipu.scopes.ipu_scope("/device:IPU:0"):
        tf.train.create_global_step()
        result = ipu.ipu_compiler.compile(lambda: program(infeed))
    with tf.Session() as session:
        session.run([tf.global_variables_initializer(), infeed.initializer])
        for _ in range(runs):
            session.run(result)
        return session.run({variable.op.name: variable for variable in tf.global_variables()})


def loop(ipu, optimizer, length):
    def body(x):
        return optimizer.minimize(loss_of(x), tf.train.get_global_step())

    return lambda infeed: ipu.loops.repeat(length, body, infeed_queue=infeed)


@pytest.mark.parametrize(
    "inner, method, replicas",
    [("sgd", "SUM", 1), ("adam", "mean", 1), ("momentum", "Running_Mean", 1), ("sgd", "MEAN", 2), ("adam", "SUM", 2)],
)
def test_accumulation_updates_once_per_round(ipu, inner, method, replicas):
    kinds = ipu.optimizers
    kind = kinds.GradientAccumulationOptimizerV2 if replicas == 1 else kinds.CrossReplicaGradientAccumulationOptimizerV2
    found = train(ipu, loop(ipu, kind(INNER[inner](), 3, reduction_method=method), 6), replicas)
    reduce = np.sum if method == "SUM" else np.mean
    np.testing.assert_allclose(found["weight"], expected(inner, 4, 3, replicas, reduce), atol=1e-5)
    slots = {"sgd": [], "momentum": ["weight/Momentum"]}.get(inner, ADAM_STATE)
    assert found["global_step"] == 4 and set(found) == {"global_step", "weight", "unused", *slots}


@pytest.mark.parametrize("inner, replicas", [("sgd", 1), ("momentum", 1), ("sgd", 2), ("momentum", 2)])
def test_the_older_accumulation_moves_the_velocity_once_per_round(ipu, inner, replicas):
    optimizer = ipu.gradient_accumulation_optimizer.CrossReplicaGradientAccumulationOptimizer(INNER[inner](), 2)
    found = train(ipu, loop(ipu, optimizer, 4), replicas)
    np.testing.assert_allclose(found["weight"], expected(inner, 4, 2, replicas), atol=1e-5)
    assert found["global_step"] == 8


def test_the_mean_over_replicas_may_be_around_the_accumulation(ipu):
    optimizer = ipu.optimizers.CrossReplicaOptimizer(ipu.optimizers.GradientAccumulationOptimizerV2(INNER["sgd"](), 2))
    np.testing.assert_allclose(train(ipu, loop(ipu, optimizer, 2), 4)["weight"], expected("sgd", 2, 2, 4), atol=1e-5)


def test_the_mean_over_replicas_takes_a_gradient_of_unknown_shape(ipu):
    def body(x):
        pairs = [(tf.reshape(x, [tf.size(tf.unique(x).y)]), tf.get_variable("weight", initializer=START))]
        return ipu.optimizers.CrossReplicaOptimizer(INNER["sgd"]()).apply_gradients(pairs)

    found = train(ipu, lambda infeed: ipu.loops.repeat(1, body, infeed_queue=infeed), ipus=2, runs=1)
    np.testing.assert_allclose(found["weight"], START - RATE * DATA[:2].mean(0), atol=1e-6)


def test_totals_come_in_the_accumulators_dtype(ipu):
    class Noting(ipu.optimizers.IpuOptimizer):
        def apply_gradients(self, pairs, global_step=None, name=None):
            assert self._opt is sgd and pairs[0][0].shape == []
            return tf.get_variable("seen", initializer=tf.zeros_initializer(), shape=[]).assign(pairs[0][0]).op

    def body(x):
        return optimizer.minimize(tf.get_variable("half", initializer=np.float16(0)) * 6e4)

    sgd = INNER["sgd"]()
    optimizer = ipu.optimizers.GradientAccumulationOptimizerV2(Noting(sgd), 4, dtype=lambda variable: np.float32)
    assert train(ipu, lambda infeed: ipu.loops.repeat(4, body, infeed_queue=infeed))["seen"] == 24e4


def test_wrappers_in_a_pipeline_map_each_micro_batch_and_then_average_the_replicas(ipu):
    seen = []

    def clip_and_decay(gradient, value):
        seen.append(gradient)
        return None if gradient is None else tf.clip_by_value(tf.convert_to_tensor(gradient), -1, 1) + 0.1 * value

    def program(infeed):
        return ipu.pipelining_ops.pipeline(
            [tf.identity, loss_of],
            4,
            infeed_queue=infeed,
            optimizer_function=lambda loss: ipu.pipelining_ops.OptimizerFunctionOutput(optimizer, loss),
            outfeed_mask=[True],
        )

    kinds = ipu.optimizers
    optimizer = kinds.MapGradientOptimizer(kinds.ShardedOptimizer(INNER["momentum"]()), clip_and_decay)
    optimizer = kinds.CrossReplicaOptimizer(optimizer)
    found = train(ipu, program, ipus=4)
    wanted = expected("momentum", 2, 4, 2, each=lambda gradient, weight: gradient.clip(-1, 1) + 0.1 * weight)
    np.testing.assert_allclose(found["weight"], wanted, atol=1e-5)
    assert len(seen) == 2 and optimizer.get_name() == "Momentum" and optimizer.get_slot_names() == ["momentum"]
    assert [slot.op.name for slot in optimizer.variables()][-1] == "weight/Momentum"


def without_a_loop(ipu, optimizer):
    return lambda infeed: optimizer.minimize(loss_of(infeed._dequeue()))


def reading_the_update(ipu, optimizer):
    def body(total, x):
        with tf.control_dependencies([optimizer.minimize(loss_of(x))]):
            return total + tf.reduce_sum(tf.trainable_variables()[0].read_value())

    return lambda infeed: ipu.loops.repeat(4, body, [0.0], infeed)


@pytest.mark.parametrize(
    "program, phrase, runs",
    [
        (lambda ipu, optimizer: loop(ipu, optimizer, 6), "Detected a gradient accumulation operation with 4", 2),
        (without_a_loop, "outside loops.repeat", 12),
        (reading_the_update, "reads the result", 3),
    ],
)
def test_what_an_ipu_refuses_fails_at_the_first_run_and_works_without_its_limits(ipu, program, phrase, runs):
    def attempt(runs):
        with tf.Graph().as_default():
            return train(
                ipu, program(ipu, ipu.optimizers.GradientAccumulationOptimizerV2(INNER["sgd"](), 4)), runs=runs
            )

    attempt(runs=0)
    with pytest.raises(tf.errors.FailedPreconditionError, match=phrase):
        attempt(runs=1)
    with ipu_compat.installed(hardware_limits=False):
        np.testing.assert_allclose(attempt(runs)["weight"], expected("sgd", 3, 4), atol=1e-5)


def test_a_failed_run_leaves_no_partial_round(ipu):
    optimizer = ipu.optimizers.GradientAccumulationOptimizerV2(INNER["sgd"](), 4)
    infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.from_tensor_slices(DATA[:6]))
    with ipu.scopes.ipu_scope("/device:IPU:0"):
        step = ipu.ipu_compiler.compile(lambda: loop(ipu, optimizer, 4)(infeed))
    start = [tf.global_variables_initializer(), infeed.initializer]
    with tf.Session() as session:
        session.run(start)
        session.run(step)
        with pytest.raises(tf.errors.OutOfRangeError):
            session.run(step)
        session.run(infeed.deleter)
        session.run(start)
        session.run(step)
        np.testing.assert_allclose(session.run(tf.trainable_variables()[0]), expected("sgd", 1, 4), atol=1e-5)


def test_the_older_accumulation_refuses_other_optimizers(ipu):
    with pytest.raises(tf.errors.FailedPreconditionError, match="AdamOptimizer would also move"):
        train(ipu, loop(ipu, ipu.optimizers.GradientAccumulationOptimizer(INNER["adam"](), 2), 2))


@pytest.mark.parametrize(
    "options, phrase",
    [
        ({"num_mini_batches": 0}, "num_mini_batches must be"),
        ({"reduction_method": None}, "Cannot parse None as one of GradientAccumulationReductionMethod."),
        ({"offload_weight_update_variables": False, "replicated_optimizer_state_sharding": True}, "must be offloaded"),
    ],
)
def test_bad_arguments(ipu, options, phrase):
    with pytest.raises(ValueError, match=phrase):
        ipu.optimizers.GradientAccumulationOptimizerV2(INNER["sgd"](), **{"num_mini_batches": 2, **options})


class ByHand(tf.train.Optimizer):
    """Accumulates and averages with the raw ops, as the vendor's CNN trainer does."""

    def __init__(self, inner, count):
        super().__init__(False, "ByHand")
        self._inner, self._count = inner, count

    def apply_gradients(self, pairs, global_step=None, name=None):
        from tensorflow.compiler.plugin.poplar.ops import gen_poputil_ops
        from tensorflow.python.ipu.ops import cross_replica_ops

        def total(gradient, variable):
            dense = tf.reshape(gradient, variable.shape)
            with tf.colocate_with(dense):
                summed = gen_poputil_ops.ipu_stateful_gradient_accumulate(dense, num_mini_batches=self._count)
                mean = gen_poputil_ops.ipu_replication_normalise(cross_replica_ops.cross_replica_sum(summed))
            return tf.cast(mean, variable.dtype.base_dtype), variable

        return self._inner.apply_gradients([total(*pair) for pair in pairs if pair[0] is not None], global_step, name)


@pytest.mark.parametrize("inner, replicas", [("sgd", 1), ("momentum", 1), ("momentum", 2)])
def test_the_accumulation_op_trains_in_rounds_that_may_span_runs(ipu, inner, replicas):
    found = train(ipu, loop(ipu, ByHand(INNER[inner](), 3), 2), replicas, runs=6)
    np.testing.assert_allclose(found["weight"], expected(inner, 4, 3, replicas), atol=1e-5)
    assert found["global_step"] == 12


def test_the_accumulation_op_gives_zeros_between_the_sums(ipu):
    from tensorflow.compiler.plugin.poplar.ops import gen_poputil_ops

    x, session = tf.placeholder(tf.float32, []), tf.Session()
    total = gen_poputil_ops.ipu_stateful_gradient_accumulate(x, 3)
    assert [session.run(total, {x: value}) for value in range(1, 8)] == [0, 0, 6, 0, 0, 15, 0]


def test_the_count_of_mini_batches_may_be_a_tensor(ipu):
    def program(infeed):
        count = tf.placeholder_with_default(3, [])
        optimizer = ipu.optimizers.GradientAccumulationOptimizerV2(INNER["adam"](), count, reduction_method="mean")
        return loop(ipu, optimizer, 2 * count)(infeed)

    np.testing.assert_allclose(train(ipu, program)["weight"], expected("adam", 4, 3, reduce=np.mean), atol=1e-5)


def test_an_accumulated_update_may_enqueue(ipu):
    class Watching(tf.train.GradientDescentOptimizer):
        def apply_gradients(self, pairs, global_step=None, name=None):
            return tf.group(seen.enqueue(pairs[0][0]), super().apply_gradients(pairs))

    seen = ipu.ipu_outfeed_queue.IPUOutfeedQueue()
    optimizer = ipu.optimizers.GradientAccumulationOptimizerV2(Watching(RATE), 2)
    infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.from_tensor_slices(DATA))
    op, session = compiled(ipu, lambda: loop(ipu, optimizer, 4)(infeed)), started(infeed)
    session.run(op)
    weights = START - RATE * session.run(seen.dequeue()).cumsum(0)
    np.testing.assert_allclose(weights, [expected("sgd", updates, 2) for updates in (1, 2)], atol=1e-5)


def test_accumulation_in_tensorflows_own_loop(ipu):
    def program(infeed):
        def body(index):
            optimizer = ipu.optimizers.GradientAccumulationOptimizerV2(INNER["momentum"](), 3)
            with tf.control_dependencies([index]):
                update = optimizer.minimize(loss_of(infeed._dequeue()))
            with tf.control_dependencies([update]):
                return index + 1

        return tf.while_loop(lambda index: index < 6, body, [0], parallel_iterations=1)

    np.testing.assert_allclose(train(ipu, program)["weight"], expected("momentum", 4, 3), atol=1e-5)
