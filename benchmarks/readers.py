"""Prints the speed of ResNet's readers beside that of training, and how every reader's cost grows with its input."""

import io
import statistics
import struct
import tempfile
from pathlib import Path
from typing import Any, Dict, Iterator, Mapping, Tuple

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks import reader_sizes
from benchmarks.reporting import print_table, ratio
from benchmarks.steps import Training, timing_parser
from benchmarks.trials import interleaved
from pipestages.run.job import load_job
from pipestages.tfcompat import tf

TABLES = ["size", "limits", "speed"]
EXAMPLES = 500
# Each format meets the fastest network that is usually trained on it.
RESNET_18 = {"model_size": 18, "pipeline_splits": "stage3/unit1", "micro_batch_size": 4, "pipeline_depth": 4}


class Reading:
    """A call reads the micro-batches of one step."""

    def __init__(self, config: str, settings: Mapping[str, Any]) -> None:
        model = load_job(config, overrides=[{"pipeline_num_parallel": 1, **settings}]).model
        with tf.Graph().as_default():
            steps = model.train_data(0).batch(model.config["gradient_accumulation_count"])
            iterator = tf.data.make_initializable_iterator(steps)
            self._next, self._session = iterator.get_next(), tf.Session()
        self._session.run(iterator.initializer)
        self()

    def __call__(self) -> None:
        self._session.run(self._next)


Pairs = Dict[str, Tuple[Reading, Training]]


def prepare(folder: Path) -> Pairs:
    """Writes files of each format in `folder`, and pairs each reader with a training."""
    for write in (_write_idx, _write_cifar, _write_photographs):
        write(folder)
    data = {"data_dir": str(folder)}
    classes = {"dataset": "folder", "data_dir": str(folder / "classes")}
    small, medium, large = Training("fashion-mnist", {}), Training("cifar10", {}), Training("resnet50", RESNET_18)
    return {
        "IDX, ResNet-8": (Reading("fashion-mnist", data), small),
        "CIFAR-10, ResNet-20": (Reading("cifar10", data), medium),
        "TFRecords, ResNet-18": (Reading("resnet50", {**RESNET_18, **data}), large),
        "folders, ResNet-18": (Reading("resnet50", {**RESNET_18, **classes}), large),
    }


def rows(pairs: Pairs, rounds: int, seconds: float) -> Iterator[Tuple[str, ...]]:
    for title, (reading, training) in pairs.items():
        times = interleaved({"read": reading, "trained": training}, rounds, seconds)
        rates = [f"{training.runner.global_batch_size / statistics.median(turns):,.0f}" for turns in times.values()]
        yield (title, *rates, ratio(times["trained"], times["read"]))


def _noise(*shape: int) -> np.ndarray:
    """Values below 10, which do for pixels and for labels."""
    return np.random.RandomState(0).randint(10, size=shape).astype(np.uint8)


def _write_idx(folder: Path) -> None:
    for name, array in (("images", _noise(EXAMPLES, 28, 28)), ("labels", _noise(EXAMPLES))):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (folder / f"train-{name}-idx{array.ndim}-ubyte").write_bytes(header + array.tobytes())


def _write_cifar(folder: Path) -> None:
    for number in range(1, 6):
        (folder / f"data_batch_{number}.bin").write_bytes(_noise(EXAMPLES // 5, 3073).tobytes())


def _write_photographs(folder: Path) -> None:
    """scikit-learn's two photographs, as JPEGs of ImageNet's commonest size."""
    with tf.io.TFRecordWriter(str(folder / "train-00000-of-00001")) as records:
        for label, pixels in enumerate(load_sample_images().images, 1):
            jpeg, example, own = io.BytesIO(), tf.train.Example(), folder / "classes" / str(label)
            Image.fromarray(pixels).resize((500, 375)).save(jpeg, "JPEG", quality=96, subsampling=0)
            example.features.feature["image/encoded"].bytes_list.value.append(jpeg.getvalue())
            example.features.feature["image/class/label"].int64_list.value.append(label)
            own.mkdir(parents=True)
            for number in range(EXAMPLES // 2):
                records.write(example.SerializeToString())
                (own / f"{number}.jpg").write_bytes(jpeg.getvalue())


if __name__ == "__main__":
    parser = timing_parser("readers", __doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--readers", nargs="+", choices=reader_sizes.CASES, default=list(reader_sizes.CASES))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if "size" in arguments.tables:
            print_table(reader_sizes.HEADER, reader_sizes.rows(Path(scratch), arguments.readers))
        if "limits" in arguments.tables:
            print_table(reader_sizes.LIMITS_HEADER, reader_sizes.limit_rows(Path(scratch)))
        if "speed" in arguments.tables:
            header = ("Format and network", "Read, images/s", "Trained, images/s", "Ratio")
            print_table(header, rows(prepare(Path(scratch)), arguments.rounds, arguments.seconds))
