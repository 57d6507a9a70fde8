"""Choosing the Graphcore back end, and what it does on any release."""

import sys

import numpy as np
import pytest

import pipestages as ps
from pipestages import optim
from pipestages.core import backends
from pipestages.errors import UserError
from pipestages.tfcompat import tf
from tests.graphcore.model import RATE, Program, X, assert_close, first, last, plain_loop, sgd


def test_the_vendors_build_is_chosen_unless_the_engine_is_forced(install, monkeypatch):
    assert backends.choose_backend() == "engine"
    install()
    assert (backends.choose_backend(), backends.choose_backend("engine")) == ("graphcore", "engine")
    monkeypatch.setenv(backends.VARIABLE, " Engine ")
    assert backends.choose_backend() == "engine"


def test_a_declared_stand_in_is_used_only_when_forced(install, monkeypatch):
    install()
    setattr(sys.modules[backends.VENDOR_PACKAGE], backends.STAND_IN, True)
    assert backends.choose_backend() == "engine"
    monkeypatch.setenv(backends.VARIABLE, "graphcore")
    assert backends.choose_backend() == "graphcore"


@pytest.mark.parametrize("name, phrase", [("graphcore", "has no tensorflow.python.ipu"), ("grafcore", "Did you mean")])
def test_forcing_what_is_not_there_is_a_users_mistake(monkeypatch, name, phrase):
    monkeypatch.setenv(backends.VARIABLE, name)
    with pytest.raises(UserError, match=f"PIPESTAGES_BACKEND.*{phrase}"):
        ps.OutfeedQueue()


def test_a_broken_vendor_build_does_not_fall_back_to_the_engine(monkeypatch):
    def import_module(name):
        raise ModuleNotFoundError("No module named 'popdist'", name="popdist")

    monkeypatch.setattr(backends.importlib, "import_module", import_module)
    with pytest.raises(ImportError, match="popdist"):
        backends.choose_backend()


def test_inside_a_compiled_computation_it_does_not_compile_again(install):
    sdk = install("1.4")
    program = Program.__new__(Program)
    program.infeed, program.outfeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices(X)), ps.OutfeedQueue()
    queues = {"infeed_queue": program.infeed, "outfeed_queue": program.outfeed}
    with sdk.ipu_scope("/device:IPU:0"):
        program.op = sdk.compile(
            lambda rate: ps.pipeline([first, last], 4, inputs=rate, optimizer_function=sgd, replicas=2, **queues),
            [RATE],
        )
    assert_close(program.run()[0], plain_loop(replicas=2)[0])
    assert len(sdk.calls["compile"]) == 1


def test_stages_join_replicas_and_use_further_outfeeds(install):
    install("2.0")
    extra = ps.OutfeedQueue("last")

    def join(x):
        extra.enqueue({"replica": ps.replica_index()})
        return ps.cross_replica_sum(x), ps.cross_replica_mean(x, 2)

    program = Program([tf.identity, join], 2, X[:, 0], inputs=None, optimizer_function=None, replicas=4)
    sums, means = program.run()[1]
    assert_close(sums, np.repeat(X[:8, 0].reshape(2, 4).sum(axis=1), 4).reshape(2, 4))
    assert_close(means, np.repeat(X[:8, 0].reshape(4, 2).mean(axis=1), 2).reshape(2, 4))
    with tf.Session() as session:
        assert session.run(extra.dequeue())["replica"].tolist() == [0, 1, 2, 3]


def test_outside_a_pipeline_the_collectives_change_nothing(install):
    install()
    with tf.Session() as session:
        assert session.run([ps.cross_replica_sum(2.0), ps.cross_replica_mean(3.0), ps.replica_index()]) == [2, 3, 0]


def test_concurrent_functions_get_the_same_arguments(install):
    install()
    stages = [[lambda x: x + 1, lambda x: x * 2], lambda u, v: u - v]
    program = Program(stages, 2, inputs=None, optimizer_function=None, device_mapping=[[0, 1], 0])
    assert_close(program.run()[1], [1 - X[:2]])


def unshared(rate, loss):
    return ps.OptimizerFunctionOutput(tf.train.GradientDescentOptimizer(rate), ps.cross_replica_mean(loss) * 0 + loss)


def counted(x):
    tf.get_variable("seen", initializer=0.0, trainable=False).assign_add(1.0)
    return x


REFUSED = {
    "loss_weight": {"optimizer_function": lambda rate, loss: sgd(rate, loss, loss_weight=2.0)},
    "devices": {"devices": ["/CPU:0"]},
    "jit": {"jit": False},
    **{f"is {name}, but": {"pipeline_schedule": name} for name in ("GPipe", "ZeroBubble", "Looped", "ZeroBubbleV")},
    "recompute differs": {"recompute": [True, False]},
    "optimizer_stage": {"optimizer_function": None, "optimizer_stage": lambda *outputs: outputs},
    "multiple of 4": {"count": 6},
    "int64": {"data": np.arange(8, dtype=np.int64)},
    "optimizer_function writes": {"optimizer_function": lambda rate, loss: sgd(rate, counted(loss))},
    "Stage 0 writes": {"stages": [lambda rate, x: first(rate, counted(x)), last]},
    "stage 0 cannot return a value of type list": {"stages": [lambda rate, x: (rate, [x, x]), last]},
    "drift apart": {
        "replicas": 2,
        "stages": [first, lambda rate, hidden, x: last(rate, hidden, ps.cross_replica_mean(x))],
        "optimizer_function": lambda rate, loss: ps.OptimizerFunctionOutput(tf.train.AdagradOptimizer(rate), loss),
    },
}


@pytest.mark.parametrize("phrase", REFUSED)
def test_what_an_ipu_cannot_honour_is_refused_by_name(install, phrase):
    install()
    with pytest.raises(UserError, match=phrase):
        Program(**REFUSED[phrase])


def test_a_cross_replica_op_on_the_way_to_the_loss_does_not_join_the_gradients(install):
    install()
    with pytest.raises(UserError, match="drift apart"):
        Program(replicas=2, optimizer_function=unshared)


def test_the_vendors_own_cross_replica_optimizer_is_accepted(install):
    sdk = install()

    def optimizer_function(rate, loss):
        return ps.OptimizerFunctionOutput(sdk.CrossReplicaOptimizer(tf.train.GradientDescentOptimizer(rate)), loss)

    assert_close(Program(replicas=2, optimizer_function=optimizer_function).run()[0], plain_loop(replicas=2)[0])


@pytest.mark.parametrize("reader", ["stage 1", "the optimizer_function", None])
def test_a_sum_of_losses_that_would_lack_an_earlier_stages_is_refused(install, reader):
    def penalised(rate, x):
        tf.losses.add_loss(tf.reduce_sum(x))
        return first(rate, x)

    def total(loss, place):
        return tf.add_n([loss, *tf.losses.get_losses()]) if place == reader else loss

    def summing(*arguments):
        rate, loss = last(*arguments)
        return rate, total(loss, "stage 1")

    def build():
        return Program([penalised, summing], optimizer_function=lambda r, x: sgd(r, total(x, "the optimizer_function")))

    install()
    if reader is None:
        assert_close(build().run()[0], plain_loop()[0])
    else:
        with pytest.raises(UserError, match=f"In {reader}: the collection 'losses' .* lacks what stage 0 added"):
            build()


def test_replicas_cannot_each_decide_to_skip_a_step(install):
    def scaled(wrap):
        def optimizer_function(rate, loss):
            inner = wrap(ps.CrossReplicaOptimizer(tf.train.GradientDescentOptimizer(rate)))
            return ps.OptimizerFunctionOutput(optim.LossScaleOptimizer(inner, optim.DynamicScale(8)), loss)

        with tf.Graph().as_default():
            return Program(replicas=2, optimizer_function=optimizer_function)

    install()
    found = scaled(lambda optimizer: optimizer).run()[0]
    assert_close({name: found[name] for name in "ab"}, plain_loop(replicas=2)[0])
    with pytest.raises(UserError, match="outermost"):
        scaled(lambda optimizer: optim.ClipByGlobalNorm(optimizer, 1))
