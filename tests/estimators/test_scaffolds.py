import pytest
from pytest import approx

from pipestages.errors import UserError
from pipestages.tfcompat import tf
from tests.estimators.helpers import X, data, make, model_fn, plain_training, summaries, weights


def variable(name):
    return next(found for found in tf.global_variables() if found.op.name == name)


def test_a_scaffold_initialises_only_a_new_model_and_chooses_the_saver_and_the_summaries(tmp_path):
    calls = []

    def init_fn(scaffold, session):
        calls.append(scaffold.saver)
        session.run(variable("b").assign(variable("a") + 1))

    def scaffold():
        start = tf.placeholder(tf.float32, [])
        return tf.train.Scaffold(
            init_op=variable("a").assign(start),
            init_feed_dict={start: 0.5},
            init_fn=init_fn,
            summary_op=tf.summary.scalar("own", 7.0, collections=[]),
            saver=tf.train.Saver(max_to_keep=1),
        )

    estimator = make(tmp_path, scaffold=scaffold).train(data(), steps=4).train(data(), steps=4)
    assert weights(estimator) == approx(plain_training(4, (0.5, 1.5))[0])
    assert len(calls) == 1 and isinstance(calls[0], tf.train.Saver)
    assert [path.name for path in tmp_path.glob("*.index")] == ["model.ckpt-8.index"]
    assert summaries(tmp_path, "own") == {4: 7, 8: 7}


def test_a_scaffolds_local_init_op_runs_after_the_weights_are_set(tmp_path):
    def scaffold():
        return tf.train.Scaffold(init_op=tf.no_op(), local_init_op=variable("a").assign_add(4.0))

    rows = make(tmp_path, scaffold=scaffold).predict(data(1), "p")
    assert [row["p"] for row in rows] == approx(5 * 2 * X[0])


@pytest.mark.parametrize(
    "keywords, complaint",
    [
        (lambda: {"saver": tf.train.Saver()}, "saver leaves out a, b"),
        (lambda: {"ready_op": tf.constant(["table"]), "saver": tf.train.Saver(defer_build=True)}, "not ready: table"),
    ],
)
def test_a_scaffold_that_would_lose_the_weights_or_is_not_ready_is_refused(tmp_path, keywords, complaint):
    def model(mode):
        return model_fn(mode, {"scaffold": tf.train.Scaffold(**keywords())})

    with pytest.raises(UserError, match=complaint):
        make(tmp_path, model=model).train(data(), steps=4)


@pytest.mark.thorough
def test_an_init_op_does_not_undo_a_warm_start(tmp_path):
    start = weights(make(tmp_path / "old").train(data(), steps=4))
    estimator = make(
        tmp_path / "new",
        warm_start_from=tmp_path / "old",
        scaffold=lambda: tf.train.Scaffold(init_op=tf.global_variables_initializer()),
    )
    assert weights(estimator.train(data(), steps=4)) == approx(plain_training(2, start)[0])


@pytest.mark.thorough
def test_a_scaffolds_saver_may_read_other_names_to_predict_and_export(tmp_path):
    a, b = weights(make(tmp_path).train(data(), steps=4))
    estimator = make(
        tmp_path,
        computational_stages=[lambda x, y: x * tf.get_variable("c", []), lambda x: x + tf.get_variable("d", [])],
        scaffold=lambda: tf.train.Scaffold(saver=tf.train.Saver({"a": variable("c"), "b": variable("d")})),
    )
    assert list(estimator.predict(data(1))) == approx(a * X[0] + b)
    exported = estimator.export_saved_model(tmp_path / "out", lambda: tf.placeholder(tf.float32, []))
    with tf.Graph().as_default(), tf.Session() as session:
        signature = tf.saved_model.load(session, ["serve"], exported.decode()).signature_def["serving_default"]
        assert session.run(signature.outputs["output"].name, {signature.inputs["input"].name: 2}) == approx(2 * a + b)
