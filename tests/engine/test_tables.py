import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pipestages as ps
from pipestages.engine.lower.repetition import compress, expand
from pipestages.schedule import PipelineSchedule
from pipestages.tfcompat import tf

patterns = st.tuples(st.lists(st.integers(0, 3), min_size=1, max_size=5), st.integers(1, 9))


@pytest.fixture(scope="module")
def expanded():
    with tf.Graph().as_default() as graph:
        inputs = [tf.placeholder(tf.bool, [None, 2]), tf.placeholder(tf.int32)]
        rows = expand(*inputs)
    with tf.Session(graph=graph) as session:
        yield session.make_callable(rows, inputs)


@given(st.lists(patterns, min_size=1, max_size=4), st.integers(1, 6))
def test_a_compressed_table_expands_to_itself(expanded, stretches, longest_period):
    labels = np.concatenate([pattern * repeats for pattern, repeats in stretches])
    rows = np.stack([labels % 2, labels // 2], 1).astype(bool)
    np.testing.assert_array_equal(expanded(*compress(rows, longest_period)), rows)


@pytest.mark.parametrize("schedule", PipelineSchedule)
def test_no_schedule_grows_the_graph_with_the_count(schedule):
    mapping = [0, 1, 2, 2, 1, 0] if schedule is PipelineSchedule.ZeroBubbleV else [0, 1, 2, 0, 1, 2]

    def size(count):
        with tf.Graph().as_default() as graph:
            ps.pipeline(
                [lambda: tf.get_variable("w", [])] + [lambda x: 2 * x] * 5,
                count,
                device_mapping=mapping,
                outfeed_queue=ps.OutfeedQueue(),
                optimizer_function=lambda x: ps.OptimizerFunctionOutput(tf.train.GradientDescentOptimizer(1), x),
                pipeline_schedule=schedule,
                kernels="in_flight=1",  # or the longer step would be timed, and might get other kernels
            )
        return graph.as_graph_def().ByteSize()

    assert size(2049) < size(33) + 200
