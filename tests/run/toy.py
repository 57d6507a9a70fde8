"""A user's model with all that makes resume hard: shuffling, augmentation, dropout, a moving average, an optimizer."""

import os
import time

import numpy as np

import pipestages as ps
from pipestages import optim
from pipestages.errors import UserError
from pipestages.run import Examples, Key, Mode, Model, Program, Role, values
from pipestages.run.data import shuffled_indices
from pipestages.tfcompat import tf

COUNT = 23
FEATURES = np.random.RandomState(0).standard_normal((COUNT, 4)).astype(np.float32)
LABELS = (FEATURES[:, 0] > 0).astype(np.int32)


def weight(name, shape):
    return tf.get_variable(name, initializer=np.random.RandomState(len(name)).normal(0, 0.5, shape).astype(np.float32))


class Toy(Model):
    keys = (
        Key("micro_batch_size", values.integer(1), 3),
        Key("gradient_accumulation_count", values.integer(1), 2),
        Key("num_train_steps", values.integer(1), 6, Role.FREE),
        Key("width", values.integer(1), 8),
        Key("rate", values.number(0), 0.05, aliases=("lr",)),
        Key("dropout", values.number(0, 1), 0.25),
        Key("optimizer", values.choice("adam", "sgd"), "adam"),
        Key("dynamic_scale", values.boolean, False),
        Key("device_mapping", values.list_of(values.integer(0)), [0, 1], Role.FREE),
        Key("stochastic_rounding", values.boolean, False, Role.IPU),
        # Faults, each at a micro-batch's or a step's number.
        Key("nan_at", values.integer(), -1, Role.FREE),
        Key("bad_data_at", values.integer(), -1, Role.FREE),
        Key("wait_at", values.integer(), -1, Role.FREE),
    )
    verify_settings = {"dropout": 0.0}

    def program(self, mode, learning_rate):
        def hidden(x, label, index):
            x = tf.tanh(tf.matmul(x, weight("hidden", (4, self.config["width"]))))
            average = tf.get_variable(
                "average", [self.config["width"]], initializer=tf.zeros_initializer(), trainable=False
            )
            if mode is not Mode.TRAIN:
                return x, label, index
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, average.assign(0.9 * average + 0.1 * tf.reduce_mean(x, 0)))
            return tf.nn.dropout(x, rate=self.config["dropout"]) if self.config["dropout"] else x, label, index

        def head(x, label, index):
            logits = tf.matmul(x, weight("head", (self.config["width"], 2)))
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=label, logits=logits)
            if mode is Mode.TRAIN:
                return tf.reduce_mean(loss)
            return {"loss": loss, "index": index} if mode is Mode.EVAL else {"logits": logits, "index": index}

        def optimizer_function(loss):
            kind = tf.train.AdamOptimizer if self.config["optimizer"] == "adam" else tf.train.GradientDescentOptimizer
            optimizer = kind(learning_rate)
            if self.config["dynamic_scale"]:
                optimizer = optim.LossScaleOptimizer(optimizer, optim.DynamicScale(initial=4.0, growth_interval=2))
            return ps.OptimizerFunctionOutput(ps.CrossReplicaOptimizer(optimizer), loss)

        return Program(
            [hidden, head],
            outputs=["loss"],
            optimizer_function=optimizer_function if mode is Mode.TRAIN else None,
            device_mapping=self.config["device_mapping"],
            options={"jit": False},
        )

    def train_data(self, start):
        def read(indices, number):
            if number == self.config["bad_data_at"]:
                raise UserError("toy.csv, row 7: the label is missing.")
            return FEATURES[indices] * np.float32("nan" if number == self.config["nan_at"] else 1)

        def micro_batch(indices, key):
            x = tf.ensure_shape(tf.numpy_function(read, [indices, key[1]], tf.float32), [indices.shape[0], 4])
            noise = tf.random.stateless_normal(x.shape, key, stddev=0.1)
            return {"x": x + noise, "label": tf.gather(LABELS, indices), "index": tf.cast(indices, tf.int32)}

        return shuffled_indices(COUNT, self.config["micro_batch_size"], self.config["seed"], start).map(micro_batch)

    def learning_rate(self, step):
        if step == self.config["wait_at"]:
            print("waiting", flush=True)
            while not os.path.exists("go"):
                time.sleep(0.01)
        return self.config["rate"] / (1 + step)

    def examples(self, mode):
        columns = {"x": FEATURES, "label": LABELS, "index": np.arange(COUNT, dtype=np.int32)}
        return Examples(tf.data.Dataset.from_tensor_slices(columns), COUNT)
