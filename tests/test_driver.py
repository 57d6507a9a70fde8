import functools

import pytest

import pipestages as ps
from pipestages.driver import Driver, EndOfData
from pipestages.tfcompat import tf


@pytest.fixture
def driver():
    """Doubles the numbers up to 6, in calls of two steps of two."""
    with tf.Graph().as_default():
        build = functools.partial(ps.pipeline, [lambda x: x, lambda x: 2 * x], 2, repeat_count=2)
        yield Driver(build, ps.InfeedQueue(tf.data.Dataset.range(7)))


def test_the_end_of_the_data_gives_the_whole_steps_and_leaves_nothing_for_the_next_start(driver):
    with driver.open(lambda session: 0) as session:
        for _ in range(2):
            assert list(driver.call(session)[0]) == [0, 2, 4, 6]
            with pytest.raises(EndOfData) as end:
                driver.call(session)
            assert list(end.value.outputs[0]) == [8, 10]
            driver.start(session, 0)


def test_a_session_that_cannot_be_restored_is_closed(driver):
    sessions = []

    def restore(session):
        sessions.append(session)
        raise KeyError("weight")

    with pytest.raises(KeyError):
        driver.open(restore)
    with pytest.raises(RuntimeError, match="closed"):
        driver.call(sessions[0])
