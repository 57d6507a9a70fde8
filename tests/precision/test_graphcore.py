"""A policy on the Graphcore back end, which traces each stage into a graph of its own."""

import numpy as np
import pytest

import pipestages as ps
from pipestages import optim
from pipestages.errors import UserError
from pipestages.tfcompat import tf
from tests.graphcore.conftest import graph, install  # noqa: F401  (fixtures)
from tests.graphcore.model import Program, first, last, plain_loop


@pytest.fixture(autouse=True)
def sdk(install):  # noqa: F811
    install()


def scaled_sgd(rate, loss):
    return ps.OptimizerFunctionOutput(optim.LossScaleOptimizer(tf.train.GradientDescentOptimizer(rate), 8.0), loss)


def test_an_op_follows_its_activations_across_a_cut():
    seen = []

    def middle(rate, hidden, x):
        seen.append(tf.nn.relu(hidden))
        return rate, seen[0], x

    policy = ps.PrecisionPolicy("float16", ["Mul"])
    weights, _ = Program([first, middle, last], count=6, precision=policy, optimizer_function=scaled_sgd).run()
    assert [op.outputs[0].dtype for op in seen[0].graph.get_operations() if op.type == "Relu"] == [
        tf.float32,
        tf.float16,
    ]
    for name, expected in plain_loop(count=6)[0].items():
        np.testing.assert_allclose(weights[name], expected, rtol=1e-3)


def test_bfloat16_is_refused():
    with pytest.raises(UserError, match="IPUs have no bfloat16"):
        Program(precision=ps.PrecisionPolicy("bfloat16"))
