"""Trains with large saves: `python -m tests.compose.keras.job KERAS FOLDER SAVER EPOCHS [LARGEST_FILE]`."""

import importlib
import resource
import sys

import numpy as np

from pipestages.compose.keras import PipelinedModel

X = np.ones([2, 1], "float32")


def counter(keras, width=1):
    """Each epoch takes 1 off its last weight. The others stay 0, and take 12 bytes for each of `width`."""
    layers = [
        keras.layers.Dense(size, kernel_initializer="zeros", name=name) for name, size in (("a", width), ("b", 1))
    ]
    model = keras.Sequential([keras.Input((1,)), *layers])
    model.compile(keras.optimizers.SGD(1.0), lambda y, predicted: predicted)
    wrapper = PipelinedModel(model, ["b"])
    wrapper.set_pipelining_options(2)
    return wrapper


def epochs_in(model):
    return -model.get_weights()[-1][0]


def saver(keras, folder, kind):
    if kind == "backup":
        return keras.callbacks.BackupAndRestore(f"{folder}/backup")
    return keras.callbacks.ModelCheckpoint(f"{folder}/model.weights.h5", save_weights_only=True)


def fit(model, epochs, *callbacks):
    return model.fit(X, X, 1, epochs, 0, list(callbacks))


if __name__ == "__main__":
    sys.dont_write_bytecode = True
    keras = importlib.import_module(sys.argv[1])
    for limit in map(int, sys.argv[5:]):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    announcer = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: print("saved", flush=True))
    fit(counter(keras, 1 << 20), int(sys.argv[4]), saver(keras, *sys.argv[2:4]), announcer)
