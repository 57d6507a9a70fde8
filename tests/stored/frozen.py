"""A model whose backbone cannot reach the loss. Version 1 gave it optimizer slots all the same."""

import pipestages as ps
from pipestages.run import Program
from pipestages.tfcompat import tf
from tests.run.toy import Toy, weight


class Frozen(Toy):
    def program(self, mode, learning_rate):
        def backbone(x, label, index):
            return tf.stop_gradient(tf.matmul(x, weight("backbone", (4, 8)))), label

        def head(x, label):
            logits = tf.matmul(x, weight("head", (8, 2)))
            return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=label, logits=logits))

        def optimizer_function(loss):
            return ps.OptimizerFunctionOutput(tf.train.AdamOptimizer(learning_rate), loss)

        return Program([backbone, head], outputs=["loss"], optimizer_function=optimizer_function)
