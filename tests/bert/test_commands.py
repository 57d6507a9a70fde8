"""The three tasks from files to results, through the command line."""

import json
import random

import numpy as np
import pytest

from bert.data.__main__ import main as prepare_data
from pipestages.cli.main import main
from pipestages.run import Mode
from pipestages.run.job import load_model
from pipestages.run.storage import hub
from pipestages.run.storage.reading import read_weights
from tests.bert.helpers import TINY

WORDS = [f"w{number}" for number in range(18)]
VOCABULARY = "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
SHARED = {**TINY, "num_hidden_layers": 1, "vocab_file": "vocab.txt", "base_learning_rate": 0.01, "progress_bar": False}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, no_loss_curve):
    pytest.importorskip("tokenizers")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vocab.txt").write_text(VOCABULARY)
    return tmp_path


def run(command, output, settings, status=0):
    with open("config.json", "w") as file:
        json.dump(settings, file)
    assert main([command, "config.json", "--output", output]) == status
    if not status and command != "export":
        with open(f"{output}/results.json") as file:
            return json.load(file)


@pytest.mark.thorough
def test_glue_learns_predicts_and_exports(folder):
    pytest.importorskip("sklearn")
    choose = random.Random(0)
    rows = [(" ".join([WORDS[n % 2], *choose.sample(WORDS[2:], n % 5)]), n % 2) for n in range(37)]
    for split in ("train", "dev"):
        (folder / f"{split}.tsv").write_text(
            "sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows)
        )
    (folder / "test.tsv").write_text("index\tsentence\n" + "".join(f"{n}\t{row[0]}\n" for n, row in enumerate(rows)))
    settings = {**SHARED, "task_name": "sst2", "data_dir": ".", "epochs": 20, "trim_padding": True}
    settings.update(micro_batch_size=4, gradient_accumulation_count=2, initializer_range=0.2)
    assert run("train", "out", settings)["metrics"]["accuracy"] == 1

    run("predict", "out", {**settings, "micro_batch_size": 3, "replicas": 2})
    predictions = (folder / "out/predictions.tsv").read_text().splitlines()
    assert predictions[1:] == [f"{n}\t{label}" for n, (_, label) in enumerate(rows)]

    pytest.importorskip("safetensors")
    run("export", "out", settings)
    assert hub.read_config("out/huggingface")["architectures"] == ["BertForSequenceClassification"]
    again = {
        "model": "bert",
        "init_checkpoint": "out/huggingface",
        "task_name": "sst2",
        "data_dir": ".",
        "seq_length": 12,
    }
    assert run("eval", "again", again)["metrics"]["accuracy"] == 1


def test_squad_2_learns_its_answers(folder):
    def question(number, text):
        context = " ".join(WORDS[2:10])
        answers = [{"text": text, "answer_start": context.index(text)}] if text else []
        return {"id": f"q{number}", "question": WORDS[number], "answers": answers, "is_impossible": not text}

    paragraph = {"context": " ".join(WORDS[2:10]), "qas": [question(0, "w4 w5"), question(1, "")]}
    (folder / "squad.json").write_text(json.dumps({"version": "v2.0", "data": [{"paragraphs": [paragraph]}]}))
    settings = {**SHARED, "task": "SQuAD", "train_file": "squad.json", "predict_file": "squad.json"}
    settings.update(version_2_with_negative=True, max_query_length=1, doc_stride=4, initializer_range=0.2)
    metrics = run("train", "out", {**settings, "num_train_steps": 150, "gradient_accumulation_count": 2})["metrics"]
    assert (metrics["exact_match"], metrics["f1"]) == (100, 100)
    predictions = json.loads((folder / "out/predictions.json").read_text())
    assert {key: answer["prediction_text"] for key, answer in predictions.items()} == {"q0": "w4 w5", "q1": ""}


@pytest.mark.thorough
def test_phase_two_goes_on_from_phase_one(folder, capsys):
    (folder / "text.txt").write_text("\n\n".join("\n".join([" ".join([word] * 3)] * 9) for word in WORDS[:4]))
    data = {"train_file": "text.txt", "predict_file": "text.txt", "micro_batch_size": 4}
    first = run("train", "one", {**SHARED, **data, "num_train_steps": 60, "base_learning_rate": 0.03})
    assert first["metrics"]["mlm_loss"] < 0.7 * np.log(23)

    second = {"model": "bert", "init_checkpoint": "one", "seq_length": 16, "max_predictions_per_seq": 4, **data}
    second.update(num_train_steps=2, static_mask=True, validation=False)
    assert run("train", "two", second)["steps"] == 2
    assert read_weights("two")["adam_step_counter"] == 62

    (folder / "other.txt").write_text(VOCABULARY.replace("w1\nw2", "w2\nw1"))
    run("train", "three", {**second, "vocab_file": "other.txt"}, status=2)
    assert "other.txt has 'w2' where its vocabulary has 'w1'" in capsys.readouterr().err


def test_a_folder_of_records_keeps_its_splits_apart(folder, capsys, caplog):
    def count(mode, files):
        model = load_model(SHARED, {"train_file": files, "predict_file": files, "duplicate_factor": 1})
        return len(model._task.source(mode))

    (folder / "text").mkdir()
    (folder / "text/a.txt").write_text("\n\n".join("\n".join([f"{word} {word}"] * 9) for word in WORDS[:8]))
    shape = ["--seq-length", "12", "--max-predictions-per-seq", "3", "--held-out", "0.25"]
    assert prepare_data(["pretraining", "text", "--vocab-file", "vocab.txt", "--output", "records", *shape]) == 0
    held_out, train = (int(line.split()[0]) for line in capsys.readouterr().out.splitlines()[:2])
    assert (count(Mode.TRAIN, "records"), count(Mode.EVAL, "records")) == (train, held_out)
    assert "leaves out" not in caplog.text and "Left out" not in caplog.text
    assert (count(Mode.TRAIN, "records/*"), count(Mode.EVAL, "records/*")) == (train, held_out)
    assert "training leaves out held-out-*" in caplog.text
    assert count(Mode.TRAIN, "text") == count(Mode.TRAIN, "text/a.txt,")


@pytest.mark.parametrize(
    "settings, message",
    [
        ({}, "Set train_file, or generated_data"),
        ({"task": "GLUE"}, "needs a task_name"),
        ({"train_file": "vocab.txt", "vocab_file": None}, "Set vocab_file"),
        ({"train_file": "vocab.txt", "vocab_file": "typo.txt"}, "vocab_file is typo.txt"),
    ],
)
def test_missing_data_is_named(capsys, settings, message):
    run("train", "out", {**SHARED, "num_train_steps": 1, **settings}, status=2)
    assert message in capsys.readouterr().err
