import numpy as np
import pytest

import pipestages as ps
from pipestages import optim
from pipestages.tfcompat import tf
from tests.graphcore.model import RATE, Program, X, assert_close, plain_loop


@pytest.mark.parametrize("outer", [ps.CrossReplicaOptimizer, lambda optimizer: optimizer], ids=["twice", "inside"])
def test_a_dynamic_scale_around_the_replica_mean_makes_one_decision(outer):
    def optimizer_function(rate, loss):
        inner = ps.CrossReplicaOptimizer(tf.train.GradientDescentOptimizer(RATE))
        return ps.OptimizerFunctionOutput(outer(optim.LossScaleOptimizer(inner, optim.DynamicScale(8))), loss)

    data = X.copy()
    data[9] = np.inf  # in the second step, on one replica
    with tf.Graph().as_default():
        found, _ = Program(data=data, replicas=2, repeat_count=2, optimizer_function=optimizer_function).run()
    assert_close({name: found[name] for name in "ab"}, plain_loop(replicas=2)[0])
    assert (found["loss_scale/scale"], found["loss_scale/skipped_steps"]) == (4, 1)
