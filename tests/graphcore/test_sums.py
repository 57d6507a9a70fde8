"""`accumulate_outfeed` of integers, which the vendor's accumulators do not take."""

import numpy as np
import pytest

from pipestages.errors import UserError
from pipestages.tfcompat import tf
from tests.graphcore.model import Program, assert_close, first, last, plain_loop, sgd

# Far beyond what float32 counts exactly, and of both signs.
LARGE = np.random.RandomState(0).randint(-(2**28), 2**28, [16, 3]).astype(np.int32)
HALVES = np.arange(16, dtype=np.float32) + 0.5


def summed(data, stage=tf.identity, count=4, **keywords):
    usual = {"inputs": None, "optimizer_function": None, "accumulate_outfeed": True}
    return Program([tf.identity, stage], count, data, **usual, **keywords).run()[1]


def assert_exactly(found, wanted):
    np.testing.assert_equal(found, wanted)
    assert [one.dtype for one in found] == [one.dtype for one in wanted]


@pytest.mark.parametrize("release", ["2.0", "2.1", "3.4"])
def test_integers_are_summed_exactly(install, release):
    sdk = install(release)
    found = summed(LARGE, lambda x: (x, tf.cast(x[0] % 7, tf.float16), 1), repeat_count=2, replicas=2)
    steps = LARGE.reshape(2, 4, 2, 3)
    small = (steps[..., 0] % 7).sum(1).astype(np.float16)
    assert_exactly(found, [steps.sum(1, np.int32), small, np.full([2, 2], 4, np.int32)])
    assert sdk.calls["pipeline"][0].get("accumulate_outfeed", False) == (release != "2.0")


@pytest.mark.parametrize(
    "data, choice, dtype",
    [
        (np.arange(-8, 8, dtype=np.int8), None, np.int8),
        (np.arange(240, 256).astype(np.uint8), tf.float32, np.float32),
        (HALVES > 1, tf.float32, np.float32),
        (HALVES > 1, tf.int32, np.int32),
        (HALVES, np.int32, np.int32),
        (LARGE, lambda tensor: tensor.dtype, np.int32),
    ],
)
def test_each_value_is_cast_to_the_chosen_dtype_and_then_summed(install, data, choice, dtype):
    install()
    assert_exactly(summed(data, accumulate_outfeed_dtype=choice), [data[None, :4].astype(dtype).sum(1, dtype)])


@pytest.mark.parametrize("release", ["2.1", "3.4"])
def test_the_optimizer_gets_the_integers_themselves(install, release):
    def counting(rate, hidden, x):
        return (*last(rate, hidden, x), tf.reduce_all(x > 0), tf.constant(-(2**28) - 1), tf.size(x))

    def optimizer_function(rate, loss, is_positive, large, size):
        return sgd(rate, loss * tf.cast(is_positive & tf.equal(large, -(2**28) - 1), tf.float32))

    install(release)
    mask = [True, True, True, True, False]
    program = Program(
        [first, counting], optimizer_function=optimizer_function, outfeed_mask=mask, accumulate_outfeed=True
    )
    weights, outfed = program.run()
    assert_close(weights, plain_loop()[0])
    assert_exactly(outfed, [np.array([8], np.int32)])


def test_what_cannot_be_summed_is_refused(install):
    install()
    with pytest.raises(TypeError, match="only sum numbers"):
        summed(HALVES > 1)
    with pytest.raises(UserError, match="accumulate_outfeed_dtype.*tensor as gradient_accumulation_count"):
        summed(LARGE, count=tf.constant(4), accumulate_outfeed_dtype=tf.int32)
