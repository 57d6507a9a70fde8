"""Sources as `tf.data` datasets of {"image", "label"}. The work is NumPy's and Pillow's, on tf.data's threads."""

import os
from typing import Any, Callable, Dict, Mapping, Sequence

import numpy as np

from pipestages.run import Examples
from pipestages.run.data import shuffled_indices
from pipestages.tfcompat import tf
from resnet.data.mixing import Batch, Mixing
from resnet.data.preprocess import Crops, Preprocess, Random, WholeImages
from resnet.data.source import Arrays, Source

GENERATED_EXAMPLES = 256  # How many there are to evaluate or predict.
_GENERATED_MICRO_BATCHES = 7  # They are kept and repeated, so that a benchmark times the model alone.
_READ_AT_ONCE = 32


class Streams:
    """The input of a config that `settings.resolve` has completed."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config
        self._mixing = Mixing(config["num_classes"], config["mixup_alpha"], config["cutmix_lambda"])
        size, flip = config["image_size"], config["flip"]
        recipe = [config[name] for name in ("normalise_input", "image_mean", "image_std", "crop_pct", "resample")]
        self._preprocess: Preprocess = Crops(size, flip, *recipe)
        if config["model_family"] == "cifar":
            self._preprocess = WholeImages(size, config["image_channels"], flip, config["crop_padding"])
        self.image_shape = [size, size, self._preprocess.channels]

    def training(self, source: Source, start: int) -> Any:
        """Endless augmented micro-batches from number `start` on. Each depends on the seed and its number alone."""
        size = self._config["micro_batch_size"]

        def load(indices: np.ndarray, key: np.ndarray) -> Batch:
            images, labels = source.read(indices)
            random = Random(key)
            return self._mixing(self._preprocess(images, random), labels, random)

        label = tf.TensorSpec([size], tf.int32)
        if self._mixing.is_on:
            label = tf.TensorSpec([size, self._mixing.classes], tf.float32)
        return self._map(shuffled_indices(len(source), size, self._config["seed"], start), load, label, source)

    def in_order(self, source: Source) -> Examples:
        """Each example once, without augmentation."""

        def load(indices: np.ndarray) -> Batch:
            images, labels = source.read(indices)
            return self._preprocess(images, None), labels

        indices = tf.data.Dataset.range(len(source)).batch(_READ_AT_ONCE)
        return Examples(self._map(indices, load, tf.TensorSpec([None], tf.int32), source).unbatch(), len(source))

    def generated(self, start: int) -> Any:
        """Endless micro-batches of noise with random labels, from number `start` on."""
        size, seed = self._config["micro_batch_size"], self._config["seed"]

        def noise(number: tf.Tensor) -> Dict[str, tf.Tensor]:
            key = tf.stack([tf.constant(seed, tf.int64), number])
            label = tf.random.stateless_uniform([size], key + 1, 0, self._config["num_classes"], tf.int32)
            return {"image": tf.random.stateless_normal([size, *self.image_shape], key), "label": label}

        kept = tf.data.Dataset.range(_GENERATED_MICRO_BATCHES).map(noise).cache()
        return kept.repeat().skip(start % _GENERATED_MICRO_BATCHES)

    def _map(self, dataset: Any, load: Callable[..., Batch], label: tf.TensorSpec, source: Source) -> Any:
        def element(*arguments: Sequence[tf.Tensor]) -> Dict[str, tf.Tensor]:
            images, labels = tf.numpy_function(load, arguments, [tf.float32, label.dtype])
            images.set_shape([label.shape.as_list()[0], *self.image_shape])
            labels.set_shape(label.shape)
            return {"image": images, "label": labels}

        if isinstance(source, Arrays):
            return dataset.map(element)
        return dataset.map(element, self._config["pipeline_num_parallel"] or min(os.cpu_count() or 1, 16))
