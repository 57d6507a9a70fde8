import gzip
from dataclasses import replace

import numpy as np
import pytest

from bert import data
from bert.data.pretraining import records
from pipestages.errors import UserError
from pipestages.tfcompat import tf
from tests.bert.data.conftest import take

SHAPE = data.Shape(seq_length=8, vocab_size=400, max_predictions_per_seq=2)


@pytest.fixture(scope="module")
def rows():
    """Examples whose first id is their number."""
    rows = data.generated("pretraining", SHAPE, count=300).arrays()
    rows["input_ids"][:, 0] = np.arange(300)
    return rows


def write(path, rows, start=0, stop=300):
    records.write_examples(str(path), {name: column[start:stop] for name, column in rows.items()})
    return path


def test_records_read_back_once_each_and_in_order(tmp_path, rows):
    write(tmp_path / "a[1].tfrecord", rows, 0, 290), write(tmp_path / "b.tfrecord", rows, 290)
    examples = data.pretraining_records(f"{tmp_path}/a[1].tfrecord, {tmp_path}/*.tfrecord,{tmp_path}", SHAPE)
    found = take(lambda: examples.examples().dataset, 1000)
    assert len(examples) == 300 and found.keys() == rows.keys()
    for name, column in rows.items():
        assert np.array_equal(found[name], column) and found[name].dtype == column.dtype


def test_training_reshuffles_each_epoch_and_resumes_exactly(tmp_path, rows):
    for start, stop in [(0, 3), (3, 15), (15, 20)]:
        write(tmp_path / f"{start}.tfrecord", rows, start, stop)

    def stream(seed, start):
        dataset = data.pretraining_records(tmp_path, SHAPE).train_data(3, seed, start)
        assert tf.data.get_output_shapes(dataset)["input_ids"].as_list() == [3, 8]
        return dataset

    whole = take(lambda: stream(1, 0), 20)["input_ids"]
    epochs = whole[:, :, 0].reshape(3, 20).tolist()
    assert all(sorted(epoch) == list(range(20)) for epoch in epochs) and epochs[0] != epochs[1] != epochs[2]
    assert np.array_equal(take(lambda: stream(1, 2), 18)["input_ids"], whole[2:])
    assert np.array_equal(take(lambda: stream(1, 15), 5)["input_ids"], whole[15:])


@pytest.mark.parametrize(
    "change, message",
    [
        ({"seq_length": 16}, "record 1: input_ids has 8 values, but seq_length is 16"),
        ({"max_predictions_per_seq": 3}, "record 1: masked_lm_weights has 2 values, but max_predictions_per_seq is 3"),
        ({"vocab_size": 6}, r"record 1: input_ids holds \d+, but must be from 0 to 5. Check vocab_size"),
        ({"static_mask": True}, "record 1: the records have the plain layout"),
    ],
)
def test_records_that_do_not_suit_the_model_are_refused_at_once(tmp_path, rows, change, message):
    with pytest.raises(UserError, match=f"a.tfrecord, {message}"):
        data.pretraining_records(write(tmp_path / "a.tfrecord", rows), replace(SHAPE, **change))


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda content: content[:-1], "record 300: the file is truncated"),
        (lambda content: content + content[:5], "record 301: the file is truncated"),
        (lambda content: b"", "is empty"),
        (gzip.compress, "is compressed"),
        (lambda content: b"\x1f\x8b\x08\0\0\0\0\0" + gzip.compress(content)[8:], "is compressed"),  # No time stamp.
        (lambda content: b"Call me Ishmael.\n", "is not a TFRecord file"),
    ],
)
def test_broken_files_are_refused_at_once(tmp_path, rows, monkeypatch, damage, message):
    monkeypatch.setattr(records, "_CHECKED_AT_ONCE", 1)
    path = write(tmp_path / "a.tfrecord", rows)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=f"a.tfrecord.*{message}"):
        data.pretraining_records(path, SHAPE)


@pytest.mark.parametrize(
    "fault, message",
    [
        ("length", "input_ids has 7 values, but seq_length is 8"),
        ("id", "input_ids holds 1234567, but must be from 0 to 399"),
        ("checksum", "the file is damaged"),
    ],
)
def test_a_bad_record_deep_in_a_file_is_named(tmp_path, rows, monkeypatch, fault, message):
    monkeypatch.setattr(records, "_CHECKED_AT_ONCE", 1)
    bad = {**rows, "input_ids": {"length": rows["input_ids"][:, 1:], "id": np.full((300, 8), 1234567)}.get(fault)}
    if fault == "checksum":
        record = write(tmp_path / "part", rows, 0, 1).read_bytes()
        record = record[:-1] + bytes([record[-1] ^ 1])
    else:
        record = write(tmp_path / "part", bad, 0, 1).read_bytes()
    good = write(tmp_path / "a.tfrecord", rows).read_bytes()
    (tmp_path / "b.tfrecord").write_bytes(good + record + good)
    source = data.pretraining_records(tmp_path, SHAPE)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"Bad data: .*b.tfrecord, record 301: {message}"):
        take(lambda: source.train_data(4), 300)


def test_a_pattern_without_files_is_named(tmp_path, rows):
    with pytest.raises(UserError, match=r"No file matches .*b\*"):
        data.pretraining_records(f"{write(tmp_path / 'a', rows)},{tmp_path}/b*", SHAPE)
