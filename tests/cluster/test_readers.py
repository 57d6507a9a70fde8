"""ResNet's images and BERT's records are read on the workers, each its own share, in the order of one process."""

import json
from collections import defaultdict

import numpy as np
import pytest
from PIL import Image

import pipestages as ps
from bert import data
from bert.data.pretraining.records import write_examples
from pipestages.cli.main import main
from pipestages.run import Mode
from pipestages.run.data import padded_micro_batches
from pipestages.run.storage.reading import read_weights
from pipestages.tfcompat import tf
from resnet.data import loaders
from resnet.data.streams import Streams
from tests.cluster.conftest import linux_only
from tests.cluster.servers import workers
from tests.cluster.traffic import TracedRun
from tests.engine.conftest import graph  # noqa: F401
from tests.engine.harness import started
from tests.run.conftest import assert_same_weights

CONFIG = {"model": "resnet", "dataset": "folder", "model_family": "cifar", "model_size": 8, "image_size": 8}
CONFIG.update(micro_batch_size=2, gradient_accumulation_count=2, replicas=2, num_train_steps=2, data_dir="pictures")
READING = dict(CONFIG, num_classes=2, class_names=None, image_channels=3, flip=True, crop_padding=1, seed=0)
READING.update(mixup_alpha=0, cutmix_lambda=1, generated_data=False, pipeline_num_parallel=2)


def write_pictures(folder, count=6):
    for number, place in enumerate(f"{split}/{name}" for split in ("train", "val") for name in "ab"):
        (folder / "pictures" / place).mkdir(parents=True)
        for index, pixels in enumerate(np.random.RandomState(number).randint(256, size=(count, 8, 8, 3))):
            Image.fromarray(pixels.astype(np.uint8)).save(str(folder / "pictures" / place / f"{index}.png"))


def first_step(dataset, field):
    """What two replicas get in three micro-batches each, and the workers that read it."""
    infeed, outfeed = ps.InfeedQueue(dataset.map(lambda fields: fields[field])), ps.OutfeedQueue()
    op = ps.pipeline([tf.identity], 3, infeed_queue=infeed, outfeed_queue=outfeed, replicas=2)
    with started(infeed) as session:
        readers = TracedRun(session, op).devices_of("IteratorGetNext")
        return session.run(outfeed.dequeue())[0], readers


def pictures(mode):
    loader, streams = loaders.open_loader(READING, mode.value), Streams(READING)
    return streams.training(loader, 6) if mode is Mode.TRAIN else padded_micro_batches(streams.in_order(loader), 2)


@pytest.mark.parametrize("mode", [Mode.TRAIN, Mode.EVAL])
def test_each_worker_decodes_only_its_own_images(mode, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path)
    expected, _ = first_step(pictures(mode), "image")
    loaded, load = [], loaders.Loader.__call__
    monkeypatch.setattr(
        loaders.Loader, "__call__", lambda *given: loaded.append(np.concatenate(given[1:]).tolist()) or load(*given)
    )
    with workers(2, hosts=["first", "second"]), tf.Graph().as_default():
        found, readers = first_step(pictures(mode), "image")
    np.testing.assert_array_equal(found, expected)
    assert readers == {0, 1}
    times = defaultdict(int)
    for batch in loaded:
        times[tuple(batch)] += batch != [0, 0]  # which is the padding
    assert len(times) >= 6 and max(times.values()) == 1


def test_each_worker_parses_its_own_records(tmp_path):
    shape = data.Shape(8, 50, 2)
    examples = data.generated("pretraining", shape, count=14).arrays()
    for part in range(2):
        write_examples(str(tmp_path / f"{part}.tfrecord"), {name: rows[part::2] for name, rows in examples.items()})
    source = data.pretraining_records(str(tmp_path), shape)
    expected, _ = first_step(source.train_data(2, start=3), "input_ids")
    with workers(2, hosts=["first", "second"]), tf.Graph().as_default():
        found, readers = first_step(source.train_data(2, start=3), "input_ids")
    np.testing.assert_array_equal(found, expected)
    assert readers == {0, 1}


@linux_only
@pytest.mark.thorough
def test_hosts_with_and_without_the_images_train_as_one_process(hosts, tmp_path, monkeypatch, no_loss_curve):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    train = ["train", str(tmp_path / "config.json"), "--output", "out"]
    clusters = {}
    for number, (notice, counts) in enumerate(
        [("", [6, 6]), ("has other data", [6, 5]), ("cannot open the data", [6])]
    ):
        for host, count in enumerate(counts):
            write_pictures(tmp_path / f"cluster{number}-host{host}", count)
        clusters[notice] = hosts(2, "pipestages", *train)
    write_pictures(tmp_path)
    monkeypatch.chdir(tmp_path)
    assert main(train) == 0
    for notice, (chief, other) in clusters.items():
        assert [chief.wait(), other.wait()] == [0, 0], chief.read("stderr")
        assert notice in chief.read("stderr") and ("The chief reads" in chief.read("stderr")) == bool(notice)
        assert_same_weights(read_weights(str(chief.folder / "out")), read_weights("out"), 1e-5)
