"""Sources as `tf.data` datasets of {"image", "label"}. The work is NumPy's and Pillow's, on tf.data's threads."""

import os
from typing import Any, Dict, Mapping, Optional, Sequence

from pipestages.cluster.recipes import with_recipe
from pipestages.run import Examples
from pipestages.run.data import shuffled_indices
from pipestages.tfcompat import tf
from resnet.data.loaders import Loader, open_loader, preprocess_of
from resnet.data.source import Arrays

GENERATED_EXAMPLES = 256  # How many there are to evaluate or predict.
_GENERATED_MICRO_BATCHES = 7  # They are kept and repeated, so that a benchmark times the model alone.
_READ_AT_ONCE = 32


class Streams:
    """The input of a config that `settings.resolve` has completed."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config
        self.image_shape = [config["image_size"], config["image_size"], preprocess_of(config).channels]

    def training(self, loader: Loader, start: int) -> Any:
        """Endless augmented micro-batches from number `start` on. Each depends on the seed and its number alone."""
        size = self._config["micro_batch_size"]
        label = tf.TensorSpec([size], tf.int32)
        if loader.mixing.is_on:
            label = tf.TensorSpec([size, loader.mixing.classes], tf.float32)
        return self._map(shuffled_indices(len(loader.source), size, self._config["seed"], start), loader, label)

    def in_order(self, loader: Loader) -> Examples:
        """Each example once, without augmentation."""

        def by_number(numbers: Any, size: Optional[int]) -> Any:
            return self._map(numbers, loader, tf.TensorSpec([size], tf.int32))

        count = len(loader.source)
        return Examples(by_number(tf.data.Dataset.range(count).batch(_READ_AT_ONCE), None).unbatch(), count, by_number)

    def generated(self, start: int) -> Any:
        """Endless micro-batches of noise with random labels, from number `start` on."""
        size, seed = self._config["micro_batch_size"], self._config["seed"]

        def noise(number: tf.Tensor) -> Dict[str, tf.Tensor]:
            key = tf.stack([tf.constant(seed, tf.int64), number])
            label = tf.random.stateless_uniform([size], key + 1, 0, self._config["num_classes"], tf.int32)
            return {"image": tf.random.stateless_normal([size, *self.image_shape], key), "label": label}

        kept = tf.data.Dataset.range(_GENERATED_MICRO_BATCHES).map(noise).cache()
        return kept.repeat().skip(start % _GENERATED_MICRO_BATCHES)

    def _map(self, dataset: Any, loader: Loader, label: tf.TensorSpec) -> Any:
        def element(*arguments: Sequence[tf.Tensor]) -> Dict[str, tf.Tensor]:
            images, labels = tf.numpy_function(loader, arguments, [tf.float32, label.dtype])
            images.set_shape([label.shape.as_list()[0], *self.image_shape])
            labels.set_shape(label.shape)
            return {"image": images, "label": labels}

        threads = self._config["pipeline_num_parallel"] or min(os.cpu_count() or 1, 16)
        loaded = dataset.map(element, None if isinstance(loader.source, Arrays) else threads)
        return with_recipe(loaded, loader, open_loader, dict(self._config), loader.mode.value)
