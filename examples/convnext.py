"""ConvNeXt (Liu et al., arXiv:2201.03545), written with no pipeline in mind, and its registered pipelined variant.

python examples/convnext.py            trains it on the bundled digits, then scores the plain model
python examples/convnext.py --compare  times the variant's blocks against the model's own
"""

import argparse
import contextlib
import statistics
import time
from typing import Any, Callable, Dict, List, Sequence, Tuple

import numpy as np

import pipestages as ps
from pipestages import compose, optim
from pipestages.tfcompat import tf
from resnet.data.digits import load_digits

KERNEL, SIZE = 7, 64
MICRO_BATCH_SIZE, COUNT = 8, 4


def weight(name: str, *shape: int, fill: Any = None) -> tf.Variable:
    initializer = tf.truncated_normal_initializer(stddev=0.05) if fill is None else tf.constant_initializer(fill)
    return tf.get_variable(name, shape, initializer=initializer, use_resource=True)


def standardised(x: tf.Tensor) -> tf.Tensor:
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    return centred * tf.rsqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + 1e-6)


def gelu(x: tf.Tensor) -> tf.Tensor:
    return 0.5 * x * (1 + tf.math.erf(x * 0.5**0.5))


class Norm:
    def __init__(self, name: str, width: int) -> None:
        self.scale, self.shift = weight(f"{name}/scale", width, fill=1), weight(f"{name}/shift", width, fill=0)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return standardised(x) * self.scale + self.shift


class Patches:
    """A linear map of each square of `size` pixels."""

    def __init__(self, name: str, inputs: int, width: int, size: int = 1) -> None:
        self.size = size
        self.kernel, self.bias = (
            weight(f"{name}/kernel", size, size, inputs, width),
            weight(f"{name}/bias", width, fill=0),
        )

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(tf.nn.conv2d(x, self.kernel, self.size, "VALID"), self.bias)


class Block:
    def __init__(self, name: str, width: int) -> None:
        self.kernel, self.bias = (
            weight(f"{name}/kernel", KERNEL, KERNEL, width, 1),
            weight(f"{name}/bias", width, fill=0),
        )
        self.norm, self.gain = Norm(f"{name}/norm", width), weight(f"{name}/gain", width, fill=1e-6)
        self.widen, self.narrow = (
            Patches(f"{name}/widen", width, 4 * width),
            Patches(f"{name}/narrow", 4 * width, width),
        )

    def mix(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.bias_add(tf.nn.depthwise_conv2d(x, self.kernel, [1, 1, 1, 1], "SAME"), self.bias)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return x + self.gain * self.narrow(gelu(self.widen(self.norm(self.mix(x)))))


class Level:
    """The blocks of one resolution."""

    def __init__(self, name: str, inputs: int, width: int, depth: int, first: bool) -> None:
        norm, patches = (
            Norm(f"{name}/norm", width if first else inputs),
            Patches(name, inputs, width, 4 if first else 2),
        )
        self.shrink = [patches, norm] if first else [norm, patches]
        self.blocks = [Block(f"{name}/block{index}", width) for index in range(depth)]

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        for layer in [*self.shrink, *self.blocks]:
            x = layer(x)
        return x


class ConvNeXt:
    """By default the first two of the four levels of the size called Atto."""

    def __init__(self, depths: Sequence[int] = (2, 2), widths: Sequence[int] = (40, 80)) -> None:
        sizes = enumerate(zip([1, *widths], widths, depths))
        self.levels = [Level(f"level{index}", *size, first=index == 0) for index, size in sizes]
        self.norm, self.classify = Norm("norm", widths[-1]), Patches("classify", widths[-1], 10)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        for level in self.levels:
            x = level(x)
        return self.classify(self.norm(tf.reduce_mean(x, [1, 2], keepdims=True)))[:, 0, 0]


class FoldedBlock:
    """A block's function, on that block's weights, in fewer passes over the pixels.

    The norm's scale and shift, GELU's constants and the gain are linear, so they move into the two matrices. With
    u = h / sqrt(2), gelu(h) = (u + u erf(u)) / sqrt(2).
    """

    def __init__(self, block: Block) -> None:
        self.block = block

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        block, rows = self.block, tf.reshape(standardised(self.block.mix(x)), [-1, x.shape[-1]])
        widen, narrow = (0.5**0.5 * tf.squeeze(layer.kernel, [0, 1]) for layer in (block.widen, block.narrow))
        bias = 0.5**0.5 * block.widen.bias + tf.linalg.matvec(widen, block.norm.shift, transpose_a=True)
        u = tf.nn.bias_add(rows @ (tf.expand_dims(block.norm.scale, 1) * widen), bias)
        rows = tf.nn.bias_add((u + u * tf.math.erf(u)) @ (narrow * block.gain), block.narrow.bias * block.gain)
        return x + tf.reshape(rows, tf.shape(x))


@compose.register(ConvNeXt)
class PipelinedConvNeXt(compose.PipelineMixin, ConvNeXt):
    def parallelize(self) -> "PipelinedConvNeXt":
        # In later levels the matrices are larger than the activations, so folding would add work.
        for number, level in enumerate(self.levels[:2]):
            for index, block in enumerate(level.blocks):
                self.swap_layer(f"levels[{number}].blocks[{index}]", FoldedBlock(block))
        self.set_start_point("levels[1]", ipu_id=1)
        return super().parallelize()


def digits(split: str) -> Tuple[np.ndarray, np.ndarray]:
    images, labels = load_digits(split)
    return (images / 8 - 1).astype("float32").repeat(SIZE // 8, axis=1).repeat(SIZE // 8, axis=2), labels


def head(x: tf.Tensor, labels: tf.Tensor) -> Dict[str, tf.Tensor]:
    return {"loss": tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=x))}


def start(model: compose.PipelineMixin) -> Tuple[tf.Session, Callable[[float], float]]:
    """A session, and a function that takes one step at a given rate and returns its loss."""
    dataset = tf.data.Dataset.from_tensor_slices(digits("train")).shuffle(2000, seed=0).repeat()
    infeed, outfeed = ps.InfeedQueue(dataset.batch(MICRO_BATCH_SIZE, drop_remainder=True)), ps.OutfeedQueue()
    network = model.pipeline_network(["loss", "learning_rate"], head, inputs="learning_rate", fields=["x", "labels"])
    rate = tf.placeholder(tf.float32, [])
    step = ps.pipeline(
        **compose.pipeline_arguments(network, model.pipeline_assignment(), compose.Training(optim.AdamW)),
        gradient_accumulation_count=COUNT,
        inputs=[rate],
        infeed_queue=infeed,
        outfeed_queue=outfeed,
        pipeline_schedule="Interleaved",
    )
    with tf.control_dependencies([step]):
        losses, _ = outfeed.dequeue()
    session = ps.Session()
    session.run([tf.global_variables_initializer(), infeed.initializer])
    return session, lambda value: float(session.run(losses, {rate: value}).mean())


def train(steps: int) -> None:
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        model = compose.pipelined(ConvNeXt()).parallelize()
        print(model.pipeline_assignment())
        images, labels = digits("test")
        x = tf.placeholder(tf.float32, images.shape)
        logits = [model(x)]
        session, step = start(model)
        logits.append(model.deparallelize()(x))
        with session:
            for number in range(steps):
                loss = step(4e-3 * min((number + 1) / 20, 1 - number / steps))
                if number % 50 == 49:
                    print(f"Step {number + 1}: loss {loss:.3f}", flush=True)
            folded, plain = session.run(logits, {x: images})
    print(f"Accuracy of the plain model on {len(labels)} held-out digits: {np.mean(plain.argmax(1) == labels):.3f}")
    print(f"Its logits reach {abs(plain).max():.1f}, and differ from the variant's by {abs(plain - folded).max():.1g}.")


def compare(rounds: int = 7, steps: int = 4) -> None:
    """The same cut with the model's own blocks and with the folded ones, in turns."""
    times: Dict[Callable[[float], float], List[float]] = {}
    with contextlib.ExitStack() as sessions:
        for parallelize in (compose.PipelineMixin.parallelize, PipelinedConvNeXt.parallelize):
            with tf.Graph().as_default():
                session, step = start(parallelize(compose.pipelined(ConvNeXt()).set_start_point("levels[1]", 1)))
            sessions.callback(session.close)
            times[step] = []
        for step in [*times] * (1 + rounds):
            began = time.perf_counter()
            for _ in range(steps):
                step(1e-4)
            times[step].append(1e3 * (time.perf_counter() - began) / steps)
    own, folded = (values[1:] for values in times.values())  # the first round warms up
    gains = np.divide(own, folded)
    print(f"A step takes {statistics.median(own):.0f} ms, and with folded blocks {statistics.median(folded):.0f} ms:")
    print(
        f"{np.median(gains):.2f} times as fast ({min(gains):.2f} to {max(gains):.2f} in {rounds} interleaved rounds)."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a ConvNeXt through its pipelined variant.")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--compare", action="store_true", help="time the folded blocks against the model's own")
    arguments = parser.parse_args()
    if arguments.compare:
        compare()
    else:
        train(arguments.steps)


if __name__ == "__main__":
    main()
