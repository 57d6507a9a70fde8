"""A user's model whose third layer does nearly all the work, and whose first and last share a weight."""

import numpy as np

from pipestages import compose
from pipestages.errors import UserError
from pipestages.run import PLANNER_KEYS, Examples, Key, Mode, Model, Program, Role, values
from pipestages.tfcompat import tf

ROWS, WIDTH, WIDE = 64, 16, 1024
TRAINING = compose.Training(tf.train.AdamOptimizer)


def weight(name, *shape):
    with tf.variable_scope("", reuse=tf.AUTO_REUSE):
        return tf.get_variable(name, shape, initializer=tf.random_normal_initializer(stddev=0.1, seed=len(name)))


def network(outputs=("loss", "learning_rate"), inputs="learning_rate"):
    layers = {
        "embed": lambda x: tf.tanh(tf.matmul(x, weight("table", WIDTH, WIDTH))),
        "light": tf.nn.softsign,
        "heavy": lambda x: tf.matmul(tf.tanh(tf.matmul(x, weight("up", WIDTH, WIDE))), weight("down", WIDE, WIDTH)),
        "project": lambda x: tf.matmul(x, weight("table", WIDTH, WIDTH), transpose_b=True),
    }
    return compose.Network(compose.chain(layers), outputs, lambda x: {"loss": tf.reduce_mean(x * x)}, inputs, "x")


def data():
    return tf.data.Dataset.from_tensors(np.random.RandomState(0).rand(ROWS, WIDTH).astype("float32")).repeat()


class Lopsided(Model):
    keys = (*PLANNER_KEYS, Key("fault", values.choice("no_data", "own_cuts"), role=Role.FREE))

    def program(self, mode, learning_rate):
        training = mode is Mode.TRAIN
        model = network() if training else network({"x": "x"}, ())
        assignment = self.automatic_assignment(model.layers)
        if assignment is None or self.config["fault"] == "own_cuts":
            assignment = compose.Assignment.split_before(model.layers, ["heavy"])
        return Program(
            model.stages(assignment),
            outputs=list(model.outputs),
            optimizer_function=TRAINING.optimizer_function(model.outputs) if training else None,
            inputs=[learning_rate] * training,
            device_mapping=assignment.devices,
            layers=assignment.stages,
            options={"jit": False},
        )

    def train_data(self, start):
        if self.config["fault"] == "no_data":
            raise UserError("rows.csv is missing.")
        return data()

    def examples(self, mode):
        return Examples(data().unbatch().take(ROWS), ROWS)

    def learning_rate(self, step):
        return 0.01
