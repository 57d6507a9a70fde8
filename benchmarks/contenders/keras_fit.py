"""One Keras model under Keras' own `fit`, `PipelinedModel`, `PipelinedStep` and `pipeline()`, all with defaults."""

import queue
import threading
from typing import Any, Callable, List

import pipestages as ps  # first, so that Keras' own fit has oneDNN too
from benchmarks.contenders import engine
from benchmarks.contenders.stock import tf
from benchmarks.models.keras_layers import keras, transformer
from benchmarks.models.tf_models import Model
from benchmarks.workloads import LEARNING_RATE, Workload
from pipestages.compose.keras import PipelinedModel


def _stepwise(model: Any, workload: Workload, batch_size: int, batches: int = 1) -> Callable[[], float]:
    """Run one long `fit`, which waits for its turn after every `batches` of its callbacks' batches."""
    arrays = tuple(workload.data(name).reshape(-1, *workload.example_shape) for name in ("inputs", "targets"))
    data = tf.data.Dataset.from_tensor_slices(arrays).batch(batch_size, drop_remainder=True).cache().repeat()
    turns, losses = threading.Semaphore(0), queue.Queue()  # type: ignore[var-annotated]

    class Turns(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any) -> None:
            if batch % batches == batches - 1:
                self.model.reset_metrics()
                losses.put(float(logs["loss"]))
                turns.acquire()

    def fit() -> None:
        turns.acquire()
        try:
            model.fit(data, steps_per_epoch=1000 * batches, verbose=0, callbacks=[Turns()])
        finally:
            losses.put(None)

    def step() -> float:
        turns.release()
        return float(losses.get())

    threading.Thread(target=fit, daemon=True).start()
    return step


def prepare_whole(workload: Workload) -> Callable[[], float]:
    model = transformer(workload)
    model.compile(keras.optimizers.SGD(LEARNING_RATE), "mse")
    return _stepwise(model, workload, workload.micro_batch * workload.count)


def prepare_accumulating(workload: Workload) -> Callable[[], float]:
    model = transformer(workload)
    model.compile(keras.optimizers.SGD(LEARNING_RATE, gradient_accumulation_steps=workload.count), "mse")
    return _stepwise(model, workload, workload.micro_batch, workload.count)


def prepare_pipelined(workload: Workload) -> Callable[[], float]:
    cuts = [f"layer{span.start}" for span in workload.stage_layers(workload.devices)[1:]]
    model = PipelinedModel(transformer(workload), cuts)
    model.set_pipelining_options(workload.count)
    model.compile(keras.optimizers.SGD(LEARNING_RATE), "mse")
    return _stepwise(model, workload, workload.micro_batch)


def _stages(workload: Workload) -> List[Any]:
    layers = transformer(workload).layers
    return [keras.Sequential(layers[span.start : span.stop]) for span in workload.stage_layers(workload.devices)]


def prepare_graph(workload: Workload) -> Callable[[], float]:
    with tf.Graph().as_default():
        *earlier, last = _stages(workload)
        stages = [lambda x, y, stage=stage: (stage(x), y) for stage in earlier]
        optimizer = tf.train.GradientDescentOptimizer(LEARNING_RATE)
        arguments = {
            "computational_stages": [*stages, lambda x, y: tf.reduce_mean(tf.square(last(x) - y))],
            "optimizer_function": lambda loss: ps.OptimizerFunctionOutput(optimizer, loss),
        }
        data = tf.data.Dataset.from_tensor_slices((workload.data("inputs"), workload.data("targets"))).repeat()
        initializer, losses = engine.build(
            workload, Model(arguments, data), range(workload.devices), reduction_method="mean"
        )
        session = ps.Session()
        session.run([tf.global_variables_initializer(), initializer])
    return lambda: float(session.run(losses).sum()) / workload.count


def prepare_step(workload: Workload) -> Callable[[], float]:
    stages = _stages(workload)
    step = ps.PipelinedStep(
        stages, keras.losses.MeanSquaredError(), keras.optimizers.SGD(LEARNING_RATE), workload.count
    )
    x, y = (tf.reshape(workload.data(name), [-1, *workload.example_shape]) for name in ("inputs", "targets"))
    return lambda: float(step(x, y))
