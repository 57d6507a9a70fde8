"""The stages of train.py: y = x * a * b, with a layer of each kind that TensorFlow 1 had."""

import tensorflow as tf
from tensorflow.keras import layers


def first(learning_rate, x, y):
    with tf.variable_scope("first", use_resource=True):
        hidden = tf.layers.dense(x, x.shape[1].value, use_bias=False, kernel_initializer=tf.ones_initializer())
    return learning_rate, hidden, y


def last(learning_rate, hidden, y):
    prediction = layers.Dense(1, use_bias=False, kernel_initializer=tf.constant_initializer(2), name="last")(hidden)
    return learning_rate, tf.losses.mean_squared_error(y, prediction)


stages = [first, last]
