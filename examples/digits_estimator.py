"""Train a two-stage network on the handwritten digits with IPUPipelineEstimator, evaluate it, and export it.

    python examples/digits_estimator.py [--model-dir DIR] [--steps N]

Run it again with the same folder and more steps, and it resumes. `tensorboard --logdir DIR` shows the curves.
"""

import argparse
import logging
import os
from typing import Any, Callable, Dict, Optional, Sequence

import estimators
from pipestages import optim
from pipestages.tfcompat import tf
from resnet.data.digits import load_digits

MICRO_BATCH_SIZE = 10
ACCUMULATION_COUNT = 4
STEPS_PER_RUN = 36  # an estimator's step is a micro-batch; this many cover the 360 test images once


def convolution(name: str, x: tf.Tensor, channels: int) -> tf.Tensor:
    kernel = tf.get_variable(f"{name}/kernel", [3, 3, x.shape[-1], channels])
    bias = tf.get_variable(f"{name}/bias", [channels], initializer=tf.zeros_initializer())
    return tf.nn.relu(tf.nn.conv2d(x, kernel, strides=1, padding="SAME") + bias)


def features(images: tf.Tensor) -> tf.Tensor:
    return convolution("conv2", convolution("conv1", images / 16, 16), 32)


def classifier(x: tf.Tensor) -> tf.Tensor:
    x = tf.reshape(tf.nn.max_pool2d(x, ksize=2, strides=2, padding="VALID"), [-1, 4 * 4 * 32])
    return tf.matmul(x, tf.get_variable("logits/kernel", [4 * 4 * 32, 10]))


def loss(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(logits=logits, labels=labels))


def metrics(logits: tf.Tensor, labels: tf.Tensor) -> Dict[str, Any]:
    return {"accuracy": tf.metrics.accuracy(labels, tf.argmax(logits, axis=-1))}


def digits(split: str) -> Callable[[], Any]:
    def input_fn() -> Any:
        images, labels = load_digits(split)
        dataset = tf.data.Dataset.from_tensor_slices((images.astype("float32"), labels))
        if split == "train":
            dataset = dataset.shuffle(len(labels)).repeat()
        return dataset.batch(MICRO_BATCH_SIZE, drop_remainder=True)

    return input_fn


def main(arguments: Optional[Sequence[str]] = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model-dir", default="runs/digits_estimator")
    parser.add_argument("--steps", type=int, default=80 * STEPS_PER_RUN, help="micro-batches, in all")
    options = parser.parse_args(arguments)

    updates = options.steps // ACCUMULATION_COUNT
    model_fn = estimators.make_model_fn(
        [features, classifier],
        loss,
        optimizer=lambda rate: optim.AdamW(rate, weight_decay=0.01, no_decay=["bias"]),
        learning_rate=optim.rates.cosine(0.01, end=updates),
        gradient_accumulation_count=ACCUMULATION_COUNT,
        metrics=metrics,
    )
    config = estimators.RunConfig(
        estimators.IPURunConfig(iterations_per_loop=STEPS_PER_RUN, num_shards=2),
        tf_random_seed=0,
        log_step_count_steps=10 * STEPS_PER_RUN,
    )
    estimator = estimators.IPUPipelineEstimator(model_fn, options.model_dir, config)

    estimator.train(digits("train"), max_steps=options.steps)
    print("accuracy: {accuracy:.4f}, loss: {loss:.4f}".format(**estimator.evaluate(digits("test"), STEPS_PER_RUN)))
    print("first predictions:", [int(row.argmax()) for row in estimator.predict(digits("test"), num_predictions=10)])
    folder = estimator.export_saved_model(
        os.path.join(options.model_dir, "export"), lambda: tf.placeholder(tf.float32, [None, 8, 8, 1])
    )
    print("exported to", os.fsdecode(folder))


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pipestages.estimators").setLevel(logging.INFO)
    main()
