"""Users' scripts: `python -m tests.cluster.programs NAME`."""

import json
import os
import sys
import threading
import time

import numpy as np

import estimators
import pipestages as ps
from pipestages.tfcompat import tf


def dense(name, shape):
    return lambda x: tf.matmul(x, tf.get_variable(name, initializer=np.float32(np.random.RandomState(0).randn(*shape))))


def data():
    return tf.data.Dataset.from_tensors((np.eye(4, dtype="float32"), [0, 1, 0, 1])).repeat()


def loss(logits, labels):
    return tf.losses.sparse_softmax_cross_entropy(labels, logits, loss_collection=None)


def pipeline():
    """It says nothing of clusters."""
    with tf.Graph().as_default():
        tf.get_variable_scope().set_use_resource(True)
        infeed = ps.InfeedQueue(data())
        step = ps.pipeline(
            [lambda x, y: (dense("hidden", (4, 8))(x), y), lambda x, y: loss(dense("head", (8, 2))(x), y)],
            gradient_accumulation_count=3,
            repeat_count=2,
            infeed_queue=infeed,
            outfeed_queue=ps.OutfeedQueue(),
            optimizer_function=lambda value: ps.OptimizerFunctionOutput(tf.train.GradientDescentOptimizer(0.1), value),
            jit=False,
        )
        with ps.Session() as session:
            session.run([tf.global_variables_initializer(), infeed.initializer])
            session.run(step)
            return {v.op.name: [v.op.device, session.run(v).tolist()] for v in tf.global_variables()}


def estimator():
    """Nor does this. The second call of `train` restores the first one's checkpoint."""
    model_fn = estimators.make_model_fn(
        [dense("hidden", (4, 8)), dense("head", (8, 2))], loss, tf.train.AdamOptimizer, 0.1, 2, jit=False
    )
    config = estimators.RunConfig(estimators.IPURunConfig(iterations_per_loop=4, num_shards=2), save_summary_steps=0)
    model = estimators.IPUPipelineEstimator(model_fn, "model", config)
    model.train(data, steps=4).train(data, steps=4)
    return {name: model.get_variable_value(name).tolist() for name in model.get_variable_names()}


def idle():
    print("joined", len(ps.join_cluster().workers), flush=True)
    time.sleep(600)


def devices():
    """TensorFlow lists them without letting other Python threads run."""
    ps.join_cluster()
    with tf.Graph().as_default(), ps.Session() as session:
        return sorted(device.name for device in session.list_devices() if device.device_type == "CPU")


def busy():
    """Holds every inter-op thread of the chief for longer than the timeout, as a long compilation does."""
    cluster, seconds = ps.join_cluster(), float(os.environ["PIPESTAGES_WORKER_TIMEOUT"])
    with tf.Graph().as_default(), ps.Session() as session:
        end = time.monotonic() + seconds
        sleep = tf.numpy_function(lambda: time.sleep(max(end - time.monotonic(), 0)), [], [])
        threads = [threading.Thread(target=session.run, args=[sleep]) for _ in range(cluster.workers[0].cores + 2)]
        for action in ("start", "join"):
            for thread in threads:
                getattr(thread, action)()


if __name__ == "__main__":
    print(json.dumps({name: globals()[name]() for name in sys.argv[1:]}))
