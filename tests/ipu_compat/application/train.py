"""A program as people wrote them for Graphcore's TensorFlow 1. It knows nothing of pipestages."""

import os
import sys

import numpy as np
import popdist
import tensorflow as tf
from tensorflow.python import ipu
from tensorflow.python.ipu import horovod as hvd
from tensorflow.python.ipu.ops import pipelining_ops
from tensorflow.python.ipu.scopes import ipu_scope

from estimators import stages  # the program's own module, under a name that pipestages uses too

tf.app.flags.DEFINE_integer("ipus", 2, "How many IPUs to select.")
tf.app.flags.DEFINE_string("schedule", "Grouped", "The pipeline's schedule.")
tf.app.flags.DEFINE_string("output", ".", "Where the checkpoint goes.")
FLAGS = tf.app.flags.FLAGS


def optimizer_function(learning_rate, loss):
    optimizer = ipu.optimizers.CrossReplicaOptimizer(tf.train.GradientDescentOptimizer(learning_rate))
    return pipelining_ops.OptimizerFunctionOutput(optimizer, loss)


def main(_):
    if popdist.isPopdistEnvSet():
        hvd.init()
    x = np.linspace(0.1, 1.0, 128, dtype=np.float32).reshape(-1, 1)
    dataset = tf.data.Dataset.from_tensor_slices({"x": x, "y": 3 * x}).batch(2, drop_remainder=True).repeat()
    infeed, outfeed = ipu.ipu_infeed_queue.IPUInfeedQueue(dataset), ipu.ipu_outfeed_queue.IPUOutfeedQueue()

    def model(learning_rate):
        return pipelining_ops.pipeline(
            computational_stages=stages,
            gradient_accumulation_count=4,
            inputs=[learning_rate],
            infeed_queue=infeed,
            outfeed_queue=outfeed,
            optimizer_function=optimizer_function,
            pipeline_schedule=next(s for s in pipelining_ops.PipelineSchedule if str(s).endswith(FLAGS.schedule)),
            outfeed_loss=True,
        )

    with tf.device("cpu"):
        learning_rate = tf.placeholder(np.float32, [])
    with ipu_scope("/device:IPU:0"):
        step = ipu.ipu_compiler.compile(model, inputs=[learning_rate])
    losses, saver = outfeed.dequeue(), tf.train.Saver()
    ipu.utils.move_variable_initialization_to_cpu()

    config = ipu.config.IPUConfig()
    config.auto_select_ipus = FLAGS.ipus
    config.selection_order = ipu.utils.SelectionOrder.SNAKE
    config.configure_ipu_system()

    with tf.Session() as session:
        session.run([tf.global_variables_initializer(), infeed.initializer])
        for _ in range(2):
            session.run(step, {learning_rate: 0.05})
        np.savetxt(sys.stdout, session.run(losses))
        saver.save(session, os.path.join(FLAGS.output, "model"), write_meta_graph=False)


if __name__ == "__main__":
    tf.app.run()
