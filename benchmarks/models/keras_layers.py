"""The transformer of `tf_layers`, from Keras' own layers and with the same weights."""

from typing import Any

import keras
from keras import ops

from benchmarks.workloads import HEAD_WIDTH, Workload, kernel


class Block(keras.layers.Layer):
    def __init__(self, name: str, width: int) -> None:
        super().__init__(name=name)

        def linear(role: str, inputs: int = width, outputs: int = width) -> Any:
            start = kernel(f"{name}/{role}", [inputs, outputs])
            return keras.layers.Dense(outputs, kernel_initializer=lambda *_, **__: start)

        self.projections = [linear(role) for role in ("query", "key", "value")]
        self.mix, self.up, self.down = linear("output"), linear("up", outputs=4 * width), linear("down", 4 * width)
        self.norms = [keras.layers.LayerNormalization(epsilon=1e-5) for _ in range(2)]

    def call(self, tokens: Any) -> Any:
        length, width = tokens.shape[1:]
        x = ops.reshape(tokens, [-1, width])
        query, key, value = (
            ops.transpose(ops.reshape(project(x), [-1, length, width // HEAD_WIDTH, HEAD_WIDTH]), [0, 2, 1, 3])
            for project in self.projections
        )
        weights = ops.softmax(ops.matmul(query * HEAD_WIDTH**-0.5, ops.swapaxes(key, 2, 3)))
        attended = ops.reshape(ops.transpose(ops.matmul(weights, value), [0, 2, 1, 3]), [-1, width])
        x = self.norms[0](x + self.mix(attended))
        x = self.norms[1](x + self.down(ops.gelu(self.up(x), approximate=False)))
        return ops.reshape(x, [-1, length, width])


def transformer(workload: Workload) -> keras.Model:
    blocks = [Block(f"layer{number}", workload.width) for number in range(workload.layers)]
    return keras.Sequential([keras.Input(workload.example_shape), *blocks])
