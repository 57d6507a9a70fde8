from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bert import data
from bert.data.__main__ import main
from bert.data.paths import find_files
from bert.data.pretraining import corpus
from bert.data.pretraining.layouts import fields_of, to_static
from bert.data.pretraining.masking import trimmed_lengths
from pipestages.base.filesystem.paths import as_path, copy_file, files_under
from pipestages.errors import UserError
from tests.bert.data.conftest import TOKENS, take, words
from tests.places import address

PLAIN = data.Shape(seq_length=16, vocab_size=len(TOKENS), max_predictions_per_seq=4)
STATIC = replace(PLAIN, static_mask=True)
CLS, SEP, MASK, W0 = map(TOKENS.index, ["[CLS]", "[SEP]", "[MASK]", "w0"])


@pytest.fixture
def text(tmp_path):
    """Ten documents. Document d has the words 10d to 10d + 9 in order, so a token tells where it came from."""
    documents = ["\n".join(words(n, n + 2) for n in range(10 * d, 10 * d + 10, 2)) for d in range(10)]
    (tmp_path / "corpus.txt").write_text("\n\n".join(documents) + "\n")
    return tmp_path / "corpus.txt"


def same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)


def test_pairs_and_masks_follow_the_recipe(text, tokenizer):
    rows = data.pretraining_text(text, tokenizer, PLAIN, data.Masking(duplicate_factor=40)).arrays()
    shown, hidden = [], []
    for row in (dict(zip(rows, values)) for values in zip(*rows.values())):
        length, count = row["input_mask"].sum(), int(row["masked_lm_weights"].sum())
        positions, ids = row["masked_lm_positions"][:count], row["input_ids"].copy()
        assert count == max(1, round(0.15 * int(length))) and (np.diff(positions) > 0).all()
        shown += list(ids[positions])
        hidden += list(row["masked_lm_ids"][:count])
        ids[positions] = row["masked_lm_ids"][:count]
        middle = list(row["segment_ids"]).index(1) - 1
        assert [ids[0], ids[middle], ids[length - 1]] == [CLS, SEP, SEP] and not ids[length:].any()
        first, second = ids[1:middle] - W0, ids[middle + 1 : length - 1] - W0
        assert (np.diff(first) == 1).all() and (np.diff(second) == 1).all()
        assert row["next_sentence_labels"] == (first[0] // 10 != second[0] // 10)
        assert row["next_sentence_labels"] or second[0] > first[-1]
    shown, hidden = np.array(shown), np.array(hidden)
    assert hidden.min() >= W0 and shown.min() == MASK
    assert (shown == MASK).mean() == pytest.approx(0.8, abs=0.04)
    assert (shown == hidden).mean() == pytest.approx(0.1, abs=0.03)
    assert 0.45 < rows["next_sentence_labels"].mean() < 0.7


@given(st.integers(0, 30), st.integers(0, 30), st.integers(2, 30))
def test_trimming_takes_from_the_longer_text(first, second, room):
    found = trimmed_lengths(first, second, room)
    while first + second > room:
        first, second = (first - 1, second) if first > second else (first, second - 1)
    assert found == (first, second)


def test_the_static_layout_holds_the_same_examples():
    plain, static = (data.generated("pretraining", shape, seed=3, count=50).arrays() for shape in (PLAIN, STATIC))
    assert set(static) == {field.name for field in fields_of(STATIC) + fields_of(PLAIN)}
    assert (static["input_ids"][:, 4] == 1).all() and (static["input_position"][:, 4] == 0).all()
    slot = np.arange(16)
    visible = (slot < static["seq_padding_index"]) & ((slot < static["mask_padding_index"]) | (slot >= 4))
    assert np.array_equal(static["input_mask"], visible) and not static["input_ids"][~visible].any()
    assert (to_static(plain)["input_position"][~visible] == 384).all() and not static["input_position"][~visible].any()
    assert np.array_equal(static["masked_lm_ids"], plain["masked_lm_ids"])
    assert (static["masked_lm_positions"] == np.arange(4)).all()
    assert np.array_equal(static["input_position"][:, :4] * plain["masked_lm_weights"], plain["masked_lm_positions"])
    for row, used in enumerate(visible):
        positions = static["input_position"][row, used]
        assert sorted(positions) == list(range(plain["input_mask"][row].sum()))
        for name in ("input_ids", "segment_ids"):
            assert np.array_equal(static[name][row, used], plain[name][row, positions])


def test_the_static_layout_masks_enough_to_fit(text, tokenizer):
    rows = data.pretraining_text(text, tokenizer, STATIC, data.Masking(masked_lm_prob=0)).arrays()
    assert rows["seq_padding_index"].max() == 16 and rows["mask_padding_index"].max() == 4


@pytest.mark.parametrize("task, labels", [("SQuAD", 2), ("GLUE", 3), ("glue", 1)])
def test_generated_fine_tuning_data(task, labels):
    rows = data.generated(task, PLAIN, count=60, num_labels=labels).arrays()
    assert rows["input_ids"].shape == (60, 16) and rows["input_ids"].max() < PLAIN.vocab_size
    assert np.array_equal(rows["input_mask"], rows["input_ids"] > 0)
    if task == "SQuAD":
        assert (rows["start_positions"] <= rows["end_positions"]).all()
        assert rows["segment_ids"][np.arange(60), [rows["start_positions"], rows["end_positions"]]].all()
    elif labels == 1:
        assert rows["label_ids"].dtype == np.float32 and 4 < rows["label_ids"].max() <= 5
    else:
        assert rows["label_ids"].dtype == np.int32 and set(rows["label_ids"]) == {0, 1, 2}


def test_examples_in_memory_resume_exactly():
    source = data.generated("squad", PLAIN, count=7)
    whole, late = take(lambda: source.train_data(3, 1), 7), take(lambda: source.train_data(3, 1, start=3), 4)
    assert same({name: rows[3:] for name, rows in whole.items()}, late)
    assert all(len(set(epoch)) == 7 for epoch in whole["unique_ids"].reshape(3, 7))


def test_the_command_writes_shards_and_holds_out_whole_documents(text, vocab_file, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(corpus, "_SHARD_SIZE", 5 * 130)
    arguments = ["pretraining", str(text), "--vocab-file", str(vocab_file), "--output", str(tmp_path / "out")]
    arguments += ["--seq-length", "16", "--max-predictions-per-seq", "4", "--static-mask", "--held-out", "0.2"]
    assert main(arguments) == 0
    names = sorted(path.name for path in (tmp_path / "out").iterdir())
    assert names == ["held-out-00000.tfrecord", "train-00000.tfrecord", "train-00001.tfrecord"]
    printed = capsys.readouterr().out
    for split, documents in [("held-out", {4, 9}), ("train", {0, 1, 2, 3, 5, 6, 7, 8})]:
        rows = data.pretraining_records(f"{tmp_path}/out/{split}-*", STATIC).arrays()
        assert set((rows["masked_lm_ids"][rows["masked_lm_weights"] > 0] - W0) // 10) == documents
        assert f"{len(rows['input_ids'])} examples in {tmp_path}/out/{split}-" in printed
    assert main(arguments) == 2 and "is in use" in capsys.readouterr().err


def test_text_from_windows_gives_the_same_records(text, tokenizer, tmp_path):
    other = tmp_path / "windows.txt"
    other.write_bytes(("\n" + text.read_text().replace("\n\n", "\n \n\n")).replace("\n", " \r\n").encode("utf-16"))
    for path in (text, other):
        data.write_pretraining_records(path, tmp_path / path.stem, tokenizer, PLAIN)
    first, second = (path.read_bytes() for path in tmp_path.glob("*/train-00000.tfrecord"))
    assert first == second


@given(st.lists(st.lists(st.text("a", min_size=1, max_size=9), min_size=1, max_size=9), max_size=9))
def test_shards_lose_no_line(documents):
    shards = list(corpus._shards(documents, 20))
    assert [line for shard in shards for piece in shard for line in piece] == sum(documents, [])
    assert all(sum(len(line) for piece in shard for line in piece) < 60 for shard in shards)


@pytest.mark.parametrize("content, share, message", [("\n \n", 0, "no text"), ("w1\nw2\n", 0.1, "too few documents")])
def test_a_failed_write_leaves_nothing(tmp_path, tokenizer, content, share, message):
    (tmp_path / "a.txt").write_text(content)
    with pytest.raises(UserError, match=message):
        data.write_pretraining_records(tmp_path, tmp_path / "out", tokenizer, PLAIN, held_out=share)
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]


@pytest.mark.parametrize("content, message", [("w1\nw2\n", "one long document"), ("w1\n\nw2\n", "a single line")])
def test_text_without_documents_or_sentences_is_reported(tmp_path, tokenizer, caplog, content, message):
    (tmp_path / "a.txt").write_text(content)
    data.pretraining_text(tmp_path, tokenizer, PLAIN)
    assert message in caplog.text


def test_every_part_of_a_line_longer_than_an_example_is_used(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text(f"{words(0, 50)}\n\n{words(50, 100)}\n")
    rows = data.pretraining_text(tmp_path, tokenizer, PLAIN).arrays()
    assert set(range(W0, W0 + 100)) <= {*rows["input_ids"].flat, *rows["masked_lm_ids"].flat}


def test_a_folder_of_text_is_read_in_any_letter_case_and_what_is_left_out_is_named(tmp_path, caplog):
    for name in ("a.txt", "B.TXT", "._a.txt", "Thumbs.db", "c.md"):
        (tmp_path / name).touch()
    (tmp_path / "more, too").mkdir()
    (tmp_path / "more, too/d.txt").touch()
    assert find_files(tmp_path, "*.txt") == [f"{tmp_path}/B.TXT", f"{tmp_path}/a.txt"]
    assert f"Left out, as not *.txt: {tmp_path}/c.md and 1 more." in caplog.text
    assert find_files(f"{tmp_path}/more, too/*.txt") == find_files(f"{tmp_path}/**/d.txt")


@pytest.mark.parametrize(
    "content, message",
    [(b"w1\rw2\r\ncaf\xe9\n", "line 3: this is not UTF-8"), (b"w1\n" + b"w2 " * 9, "line 2 is longer")],
)
def test_a_bad_line_is_named(tmp_path, tokenizer, monkeypatch, content, message):
    monkeypatch.setattr("pipestages.base.filesystem.lines.MAX_LINE", 20)
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UserError, match=f"a.txt, {message}"):
        data.pretraining_text(tmp_path, tokenizer, PLAIN)


@pytest.mark.parametrize("kind", ["local", "file", "ram"])
def test_text_and_records_may_be_in_any_place(text, tokenizer, tmp_path, kind):
    folder = address(kind, tmp_path)
    copy_file(text, as_path(folder) / "a.txt")
    counts = data.write_pretraining_records(f"{folder}/*.txt", f"{folder}/records", tokenizer, PLAIN)
    assert files_under(as_path(folder)) == ["a.txt", "records/train-00000.tfrecord"]
    source = data.pretraining_records(f"{folder}/records", PLAIN)
    assert len(source) == len(source.arrays()["input_ids"]) == counts["train"]
