"""Trains with large checkpoints: `python -m tests.estimators.job MODEL_DIR STEPS_PER_SAVE [LARGEST_FILE]`."""

import resource
import sys

from pipestages.tfcompat import tf
from tests.estimators.helpers import make


def estimator(folder, steps_per_save=4):
    """Its weight `a` ends as minus the rate times the sum of the data that it has trained on."""

    def first(number):
        ballast = tf.get_variable("ballast", [1 << 21], tf.float64, tf.zeros_initializer(), trainable=False)
        return tf.cast(number, tf.float64) * tf.get_variable("a", [], tf.float64, tf.zeros_initializer()) + ballast[0]

    config = {"save_checkpoints_steps": steps_per_save, "keep_checkpoint_max": 1, "save_summary_steps": 0}
    return make(folder, config=config, computational_stages=[first, tf.identity])


class Announcer(tf.train.SessionRunHook):
    def after_run(self, run_context, run_values):
        print("trained", flush=True)


def numbers():
    return tf.data.Dataset.range(10**9)


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    for limit in map(int, sys.argv[3:]):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    estimator(sys.argv[1], int(sys.argv[2])).train(numbers, [Announcer()], max_steps=10**6)
