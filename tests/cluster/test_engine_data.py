"""Replicas read their own share of a dataset where every worker would see the same sequence."""

import re

import numpy as np
import pytest

import pipestages as ps
from pipestages.cli.main import main
from pipestages.engine.devices.remote_datasets import can_rebuild, shard_of
from pipestages.tfcompat import tf
from tests.cluster.servers import workers
from tests.cluster.traffic import TracedRun
from tests.engine.conftest import graph  # noqa: F401
from tests.engine.harness import counting, run_once, same, started

Dataset = tf.data.Dataset


def elements(dataset):
    iterator = tf.data.make_initializable_iterator(dataset.batch(1000))
    with tf.Session() as session:
        session.run(iterator.initializer)
        return session.run(iterator.get_next())


def in_any_order():
    options = tf.data.Options()
    options.experimental_deterministic = False
    return Dataset.range(9).map(tf.square, 2).with_options(options)


def looked_up():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(np.arange(2), np.arange(2)), 0)
    return Dataset.range(9).map(table.lookup)


UNSHIPPABLE = {
    "generator": lambda: Dataset.from_generator(lambda: iter(range(9)), tf.int64),
    "py_func": lambda: Dataset.range(9).map(lambda n: tf.py_func(abs, [n], tf.int64, stateful=False)),
    "unseeded": lambda: Dataset.range(9).shuffle(9),
    "unseeded_within": lambda: Dataset.range(9).flat_map(lambda n: Dataset.range(n).shuffle(9)),
    "random_map": lambda: Dataset.range(9).map(lambda n: tf.cond(n > 0, lambda: tf.random_normal([]), lambda: 0.0)),
    "cache_file": lambda: Dataset.range(9).cache("cache"),
    "in_any_order": in_any_order,
    "table": looked_up,
}


@pytest.mark.parametrize("name", UNSHIPPABLE)
def test_datasets_that_workers_would_see_differently_stay_on_the_chief(name):
    assert not can_rebuild(UNSHIPPABLE[name]())


def test_replicas_read_files_on_their_own_workers_in_the_order_of_one_process(tmp_path):
    for number in range(3):
        (tmp_path / f"{number}.txt").write_text("".join(f"{10 * number + line}\n" for line in range(8)))
    lines = Dataset.list_files(str(tmp_path / "*.txt"), seed=1).interleave(tf.data.TextLineDataset, 2)
    dataset = lines.cache().shuffle(10, seed=2).repeat(2).map(tf.strings.to_number, 2).prefetch(2)
    expected = elements(dataset)
    with workers(2):
        infeed, outfeed = ps.InfeedQueue(dataset), ps.OutfeedQueue()
        op = ps.pipeline([same], 4, repeat_count=3, infeed_queue=infeed, outfeed_queue=outfeed, replicas=4)
        with started(infeed) as session:
            assert TracedRun(session, op).devices_of("IteratorGetNext") == {0, 1}
            assert session.run(outfeed.dequeue())[0].tolist() == expected.reshape(12, 4).tolist()
            session.run(infeed.initializer)
            session.run(infeed.deleter)
            with pytest.raises(tf.errors.OutOfRangeError):
                session.run(op)


@pytest.mark.parametrize("choice, readers", [(None, 0), (True, 1)])
def test_other_hosts_read_files_only_if_they_are_said_to_have_them(graph, choice, readers):  # noqa: F811
    with workers(2, hosts=["first", "second"]):
        infeed = ps.InfeedQueue(tf.data.TextLineDataset("lines.txt"), read_on_workers=choice)
        ps.pipeline([lambda line: None], 1, infeed_queue=infeed, replicas=2)
    assert sum(op.type == "IteratorGetNext" and "task:1" in op.device for op in graph.get_operations()) == readers


def test_reading_on_workers_is_refused_where_they_would_disagree(tmp_path, capsys):
    config = tmp_path / "toy.yml"
    config.write_text("model: tests.run.toy:Toy\nreplicas: 2\nread_on_workers: yes\n")
    with workers(4):
        assert main(["train", str(config), "--output", str(tmp_path / "out")]) == 2
    assert re.search("read_on_workers=True.*calls no Python", capsys.readouterr().err)


def test_a_share_does_not_map_the_elements_of_others():
    def odd_only(number):
        with tf.control_dependencies([tf.Assert(tf.equal(number % 2, 1), [number])]):
            return tf.identity(number)

    assert elements(shard_of(Dataset.range(6).map(odd_only).prefetch(1), 2, 1)).tolist() == [1, 3, 5]


def test_an_initializer_that_was_taken_before_the_pipeline_still_starts_it():
    with workers(2):
        infeed, outfeed = counting(), ps.OutfeedQueue()
        initializer = infeed.initializer
        op = ps.pipeline([same], 2, infeed_queue=infeed, outfeed_queue=outfeed, replicas=2)
        with ps.Session() as session:
            session.run(initializer)
            session.run(op)
            assert session.run(outfeed.dequeue())[0].tolist() == [[0, 1], [2, 3]]


def test_pipelines_of_different_layouts_share_an_infeed_only_on_the_chief():
    with workers(2):
        shipped, kept = counting(), ps.InfeedQueue(Dataset.range(9), read_on_workers=False)
        for infeed in (shipped, kept):
            ps.pipeline([lambda x: None], 1, infeed_queue=infeed, replicas=2)
        assert run_once([same, same], 2, kept)[0][0].tolist() == [0, 1]
        with pytest.raises(ValueError, match="read_on_workers=False"):
            run_once([same, same], 2, shipped)
