"""A toy model that stops at the moments in $HOLD_AT, once each, so that a test can do harm there.

Importing it changes the library, so only workers do.
"""

import os
import threading
import time
from pathlib import Path

from pipestages.run import training
from pipestages.run.storage import saving
from pipestages.tfcompat import tf
from tests.run.toy import Toy

_third_step = threading.Event()
_save = tf.train.Saver.save


def is_due(moment):
    return moment in os.environ.get("HOLD_AT", "").split() and not Path(moment).exists()


def hold(moment):
    if is_due(moment):
        print("holding", moment, flush=True)
        while not Path(moment).exists():
            time.sleep(0.01)


def save(saver, session, prefix, **keywords):
    if prefix.endswith("part1") and Path("out/ckpt-2/record.json").exists():
        hold("mid-checkpoint")
    return _save(saver, session, prefix, **keywords)


tf.train.Saver.save = save
saving._BATCH_BYTES = 400  # two parts
training.draw_loss_curve = lambda folder: None  # slower than the training


class Holding(Toy):
    def train_data(self, start):
        def wait(number):
            if number == 5 and is_due("mid-step"):  # the last micro-batch of the third step, which is read ahead
                _third_step.wait()
                time.sleep(0.2)
                hold("mid-step")
            return True

        hold("before-the-session")
        numbered = super().train_data(start).enumerate(start)
        return numbered.filter(lambda n, _: tf.reshape(tf.numpy_function(wait, [n], tf.bool), [])).map(lambda _, x: x)

    def learning_rate(self, step):
        if step == 2:
            _third_step.set()
        if step == 5:
            hold("between-steps")
        return super().learning_rate(step)
