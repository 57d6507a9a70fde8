"""Runs the SavedModel of the run in a folder on its x.npy, with pipestages out of reach, and writes logits.npy."""

import os
import sys

import numpy as np
import tensorflow.compat.v1 as tf

if __name__ == "__main__":
    sys.modules.update({name: None for name in sys.modules if name.startswith("pipestages")})
    os.chdir(sys.argv[1])
    with tf.Session(graph=tf.Graph()) as session:
        signature = tf.saved_model.load(session, ["serve"], "out/saved_model").signature_def["serving_default"]
        feeds = {signature.inputs["x"].name: np.load("x.npy")}
        np.save("logits.npy", session.run(signature.outputs["logits"].name, feeds))
