import json

import pytest

from bert.vocabulary import load_tokenizer
from pipestages.errors import UserError
from pipestages.run.job import load_model

pytest.importorskip("tokenizers")
SPECIAL = "[UNK]\n[CLS]\n[SEP]\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cased.txt").write_text(SPECIAL + "a\nA\n")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/vocab.txt").write_text(SPECIAL + "a\n[unused0]\n")
    (tmp_path / "model/config.json").write_text("{}")
    return tmp_path


def model_of(**settings):
    return load_model({"model": "bert", "task_name": "sst2", "data_dir": ".", **settings})


def test_the_case_follows_the_vocabulary_but_a_saved_run_keeps_its_own():
    model = model_of(vocab_file="cased.txt")
    assert model.config["do_lower_case"] is False and model_of(vocab_file="model").config["do_lower_case"] is True
    assert model.kept_settings({"do_lower_case": True}) == {"do_lower_case": True}


def test_the_default_vocab_size_cuts_no_vocabulary(folder):
    (folder / "long.txt").write_text(SPECIAL + "\n".join(map(str, range(30600))))
    with pytest.raises(UserError, match="Set it to 30603"):
        load_tokenizer(model_of(vocab_file="long.txt").config)
    assert len(load_tokenizer(model_of(vocab_file="long.txt", vocab_size=30522).config)) == 30522


@pytest.mark.parametrize(
    "name, content, message",
    [
        (
            "tokenizer_config.json",
            {"do_lower_case": True, "strip_accents": False},
            "strip_accents of cased.txt is True",
        ),
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapaneseTokenizer"),
        ("added_tokens.json", {"covid": 5}, "added tokens of cased.txt"),
    ],
)
def test_another_vocabulary_may_not_drop_the_checkpoints_rules(folder, name, content, message):
    assert load_tokenizer(model_of(vocab_file="cased.txt", init_checkpoint="model").config).id_of("A") == 4
    (folder / "model" / name).write_text(json.dumps(content))
    with pytest.raises(UserError, match=message):
        load_tokenizer(model_of(vocab_file="cased.txt", init_checkpoint="model").config)
