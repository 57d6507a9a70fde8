"""The choice of kernels: when they are timed, what timing may touch, and what is kept of it."""

import os
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pipestages as ps
from pipestages.engine.kernels import code_cache
from pipestages.engine.tuning import contest
from pipestages.errors import UserError
from pipestages.tfcompat import IS_TF1, tf
from tests.engine import models
from tests.engine.harness import Case, assert_same, counting, dense, run_once, run_pipelined, run_plain, scalar, sgd

timed = pytest.mark.skipif(IS_TF1, reason="nothing is timed on TensorFlow 1.15")
LONG = 10**9
SAMPLED = (models.state_that_feeds_the_loss, models.outer_tensors)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPESTAGES_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def trials(monkeypatch):
    """Made-up trials, in which XLA wins, and a change of the products by too little."""
    made = []

    @dataclass(frozen=True)
    class Trial:
        kernels: ps.Kernels

        def seconds(self):
            return {"all": 0.5}.get(self.kernels.xla, 1.0) * {"plain": 0.99}.get(self.kernels.matmul, 1.0)

        def close(self):
            made.remove(self)

    def make(analysis, count, needs, target):
        made.append(Trial(needs.kernels))
        make.count += 1
        assert len(made) <= 2
        return made[-1]

    make.count = 0
    monkeypatch.setattr("pipestages.engine.tuning.choice.Trial", make)
    yield make
    assert made == []


def chosen(width=4, **options):
    with tf.Graph().as_default():
        stages = [lambda x: dense("a", tf.fill([3, width], x)), lambda h: tf.reduce_sum(dense("b", h))]
        options = {"optimizer_function": sgd(), "outfeed_mask": [True], **options}
        return ps.kernels_of(ps.pipeline(stages, 4, infeed_queue=counting(), **options))


@timed
def test_a_timing_that_loses_a_worker_is_made_again(trials, monkeypatch):
    def lose(*_):
        raise tf.errors.UnavailableError(None, None, "Socket closed")

    with monkeypatch.context() as patch:
        patch.setattr(contest, "fastest", lose)
        assert chosen(expected_steps=LONG).xla == "none"
    assert chosen(expected_steps=LONG).xla == "all"


@timed
def test_the_fastest_is_kept_for_this_graph_and_this_machine(trials, monkeypatch):
    first = chosen(expected_steps=LONG)
    assert (first.xla, first.matmul) == ("all", "transposed")
    trials.count = 0
    assert chosen(expected_steps=1) == first and trials.count == 0
    assert chosen(width=5, expected_steps=1).xla == "none"
    monkeypatch.setattr("pipestages.base.machine.processor", lambda: "another")
    assert chosen(expected_steps=1).xla == "none"


@timed
@pytest.mark.parametrize(
    "options, xla",
    [
        ({}, "none"),
        ({"expected_steps": 100}, "none"),
        ({"expected_steps": LONG, "jit": False}, "none"),
        ({"expected_steps": LONG, "jit": True}, "all"),
        ({"expected_steps": LONG, "kernels": "xla=elementwise"}, "elementwise"),
        ({"expected_steps": LONG, "devices": ["/GPU:0"]}, "all"),
    ],
)
def test_nothing_is_timed_for_a_short_run_a_gpu_or_a_user_who_has_chosen(trials, cache, options, xla):
    assert chosen(**options).xla == xla
    assert trials.count == 0 and not cache.exists()


@timed
@pytest.mark.parametrize("content", ["", "[]", '{"format_version": 1, "kernels": "xla=some"}', '{"format_version": 2}'])
def test_a_damaged_cache_is_written_again(trials, cache, content):
    first = chosen(expected_steps=LONG)
    (path,) = cache.glob("kernels/*")
    path.write_text(content)
    assert chosen(expected_steps=LONG) == first and str(first) in path.read_text()


@timed
def test_a_cache_that_cannot_be_written_stops_nothing(trials, cache, caplog):
    cache.write_text("a file")
    assert chosen(expected_steps=LONG).xla == "all"
    assert "Set PIPESTAGES_CACHE to another folder" in caplog.text


@pytest.fixture
def quick_trials(monkeypatch, caplog):
    """Real trials, of one round. Gives how many were compared."""
    monkeypatch.setattr(contest, "_ROUNDS", 1)
    monkeypatch.setattr(contest, "_LEAST_SECONDS", 0)
    caplog.set_level("DEBUG", "pipestages")
    return lambda: caplog.text.count("times the speed of")


@timed
@pytest.mark.parametrize(
    "model",
    [pytest.param(model, marks=[] if model in SAMPLED else [pytest.mark.exhaustive]) for model in models.FEATURES],
)
@pytest.mark.thorough
def test_real_trials_take_no_data_and_change_no_state(quick_trials, model):
    case = Case(model, replicas=2, options={"expected_steps": LONG, "devices": ["/CPU:0", "/CPU:1"]})
    assert_same(run_pipelined(case), run_plain(case))
    assert quick_trials() >= 3 or model is models.loop  # whose outputs have no fixed shape to imitate


@timed
def test_real_trials_call_no_python_and_leave_the_graph_as_it_would_be(quick_trials):
    calls = []

    def size(**options):
        def stage(x):
            seen = tf.py_func(lambda x: calls.append(x) or x, [x], tf.float32)
            seen.set_shape([])
            return scalar() * seen

        with tf.Graph().as_default() as graph:
            op = ps.pipeline([stage], 2, infeed_queue=counting(), outfeed_queue=ps.OutfeedQueue(), **options)
            return ps.kernels_of(op), len(graph.get_operations())

    kernels, ops = size(expected_steps=LONG)
    assert quick_trials() and calls == []
    assert size(kernels=kernels) == (kernels, ops)


@timed
def test_shapes_that_only_the_data_knows_leave_the_choice_to_the_rule(quick_trials):
    infeed = ps.InfeedQueue(tf.data.Dataset.range(1, 3).map(lambda n: tf.ones([n])))
    (sums,), _ = run_once([tf.reduce_sum], 2, infeed, expected_steps=LONG)
    np.testing.assert_array_equal(sums, [1, 2])
    assert not quick_trials()


@given(
    st.builds(
        ps.Kernels,
        st.sampled_from(["none", "elementwise", "all"]),
        st.sampled_from([None, "plain", "batched", "transposed"]),
        st.none() | st.integers(1, 1024),
        st.none() | st.integers(1, 4096),
    )
)
def test_a_choice_is_read_back_however_it_is_written(kernels):
    loose = str(kernels).upper().replace(" ", ",\r\n").replace("=", " = ").replace("_", "-")
    assert [ps.Kernels.parse(form) for form in (str(kernels), loose, kernels.given())] == [kernels] * 3


@pytest.mark.parametrize(
    "options, message",
    [
        ({"kernels": "all"}, "expected text such as"),
        ({"kernels": "xla=al"}, "Did you mean"),
        ({"kernels": "thread=2"}, "Did you mean"),
        ({"kernels": "in_flight=0"}, "in_flight is '0'"),
        ({"kernels": "xla=all xla=none"}, "twice"),
        ({"kernels": "xla=all", "jit": False}, "Give one of them"),
    ],
)
def test_a_faulty_choice_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        chosen(**options)


def test_damaged_and_surplus_compiled_code_is_deleted(tmp_path, monkeypatch):
    whole = tf.make_tensor_proto(np.arange(9)).SerializeToString()
    for age, (name, content) in enumerate([("new", whole), ("cut", whole[:-1]), ("empty", b""), ("old", whole)]):
        (tmp_path / f"{name}.pb").write_bytes(content)
        os.utime(tmp_path / f"{name}.pb", (100 - age, 100 - age))
    monkeypatch.setattr(code_cache, "_LARGEST", 2 * len(whole))
    code_cache.tidy(tmp_path)
    assert [path.stem for path in tmp_path.glob("*.pb")] == ["new"]
