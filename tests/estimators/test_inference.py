import numpy as np
import pytest
from numpy.testing import assert_allclose

from pipestages.errors import UserError
from pipestages.tfcompat import tf
from tests.estimators.helpers import StepRecorder, X, Y, data, make, summaries, weights


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, np.prod(weights(make(folder).train(data(), steps=4)))


@pytest.mark.parametrize("replicas", [1, 2])
def test_evaluation_covers_its_steps_and_leaves_the_checkpoint_alone(trained, replicas):
    (folder, slope), hook, seen = trained, StepRecorder(), 8 * replicas
    estimator = make(folder, replicas=replicas, evaluation_hooks=[hook])
    metrics = estimator.evaluate(data(), steps=8, name=str(replicas))
    loss = np.mean((slope * X[:seen] - Y[:seen]) ** 2)
    assert metrics == pytest.approx({"loss": loss, "y": Y[:seen].mean(), "global_step": 4}, rel=1e-5)
    assert hook.steps == [4, 8] and estimator.get_variable_value("global_step") == 4
    assert summaries(folder / f"eval_{replicas}", "loss") == {4: metrics["loss"]}


def test_evaluation_that_runs_out_of_data_says_so(trained):
    with pytest.raises(UserError, match="after step 4, of the 8"):
        make(trained[0]).evaluate(data(6), steps=8)


def batches(examples, size):
    return lambda: tf.data.Dataset.from_tensor_slices((X.ravel()[:examples], Y.ravel()[:examples])).batch(size)


@pytest.mark.parametrize(
    "examples, replicas, steps",
    [
        (17, 1, None),
        (23, 2, None),
        *[
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [(1, 1, None), (12, 1, None), (13, 1, 8), (32, 1, 4)]
        ],
    ],
)
def test_evaluation_counts_each_example_once_to_the_end_of_the_data(trained, examples, replicas, steps):
    folder, slope = trained
    x = X.ravel()[: min(examples, 3 * (steps or examples))]
    metrics = make(folder, replicas=replicas).evaluate(batches(examples, 3), steps, name="end")
    expected = {"loss": np.mean((slope * x - 3 * x) ** 2), "y": 3 * x.mean(), "global_step": 4}
    assert metrics == pytest.approx(expected, rel=1e-5)


def test_an_empty_dataset_has_no_score(trained):
    with pytest.raises(UserError, match="nothing to evaluate"):
        make(trained[0]).evaluate(data(0))


def test_micro_batches_of_any_sizes_are_predicted_as_they_are(trained):
    def input_fn():
        return tf.data.Dataset.from_generator(lambda: zip(parts, parts), ("float32",) * 2, ([None], [None]))

    (folder, slope), parts = trained, np.split(X.ravel()[:19], [2, 4, 6, 8, 10, 11, 14, 17])
    rows = [row["p"] for row in make(folder).predict(input_fn, yield_single_examples=False)]
    assert list(map(len, rows)) == list(map(len, parts))
    assert_allclose(np.concatenate(rows), slope * X.ravel()[:19], rtol=1e-6)


def test_every_example_is_predicted_once_even_from_data_that_can_be_read_only_once(trained):
    folder, slope = trained
    once = iter(zip(X[:7], Y[:7]))
    rows = list(
        make(folder).predict(lambda: tf.data.Dataset.from_generator(lambda: once, ("float32",) * 2, ([2], [2])))
    )
    assert_allclose([row["p"] for row in rows], slope * X[:7].ravel(), rtol=1e-6)


def test_micro_batches_keys_and_a_limit(trained):
    folder, slope = trained
    rows = list(make(folder).predict(data(), ["p"], yield_single_examples=False, num_predictions=5))
    assert set(rows[0]) == {"p"}
    assert_allclose([row["p"] for row in rows], slope * X[:5], rtol=1e-6)


def test_with_replicas_a_prediction_is_a_micro_batch(trained):
    folder, slope = trained
    assert_allclose([row["p"] for row in make(folder, replicas=2).predict(data(11))], slope * X[:11], rtol=1e-6)


def test_the_export_is_a_plain_model_that_needs_no_labels(trained, tmp_path):
    def first(x, y):
        return x * tf.get_variable("a", []), y

    folder, slope = trained
    estimator = make(folder, computational_stages=[first, lambda x, y: x * tf.get_variable("b", [])])
    (tmp_path / "note").write_text("hello")
    exported = estimator.export_saved_model(
        tmp_path / "out", lambda: tf.placeholder(tf.float32, [None]), {"docs/note": str(tmp_path / "note")}
    )
    with tf.Graph().as_default() as graph, tf.Session() as session:
        signature = tf.saved_model.load(session, ["serve"], exported.decode()).signature_def["serving_default"]
        found = session.run(signature.outputs["output"].name, {signature.inputs["input"].name: [1, 2, 3]})
    assert_allclose(found, slope * np.array([1, 2, 3]), rtol=1e-6)
    assert not [op.type for op in graph.get_operations() if "Queue" in op.type or op.type in ("While", "Enter")]
    (version,) = (tmp_path / "out").iterdir()
    assert (version / "assets.extra/docs/note").read_text() == "hello"


def test_a_checkpoint_may_be_named_by_its_folder_and_one_key_by_itself(trained, tmp_path):
    folder, slope = trained
    rows = list(make(tmp_path).predict(data(4), "p", checkpoint_path=folder))
    assert_allclose([row["p"] for row in rows], slope * X[:4].ravel(), rtol=1e-6)
    with pytest.raises(ValueError, match="checkpoint_path is .*no folder with one"):
        make(folder).evaluate(data(), steps=4, checkpoint_path=tmp_path)


def test_an_export_whose_stages_use_the_labels_says_that_there_are_none(trained, tmp_path):
    estimator = make(trained[0], computational_stages=[lambda x, y: (x, tf.cast(y, tf.int32)), lambda x, y: x])
    with pytest.raises(UserError, match="Serving has no labels"):
        estimator.export_saved_model(tmp_path, lambda: tf.placeholder(tf.float32, [None]))
