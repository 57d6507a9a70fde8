import pytest

from bert import data
from pipestages.errors import UserError
from tests.bert.data.conftest import TOKENS, spell


def test_wordpiece_lowers_strips_accents_and_keeps_offsets(tokenizer):
    text = "😀 PLAYING,  Café\ud800 [SEP]"
    ((ids, offsets),) = tokenizer.encode_with_offsets([text])
    assert spell(ids) == "[UNK] play ##ing , cafe [ sep ]"
    assert [text[start:end] for start, end in offsets] == ["😀", "PLAY", "ING", ",", "Café", "[", "SEP", "]"]


def test_case_that_does_not_suit_the_vocabulary_is_reported(vocab_file, caplog):
    assert spell(data.Tokenizer(vocab_file, do_lower_case=False).encode(["Play play"])[0]) == "[UNK] play"
    assert "do_lower_case is false" in caplog.text


def test_a_bare_vocabulary_with_capitals_keeps_them(tmp_path):
    (tmp_path / "v").write_text("[UNK]\n[CLS]\n[SEP]\nplay\nPlay\n")
    assert data.Tokenizer(tmp_path / "v").encode(["Play play"])[0].tolist() == [4, 3]


@pytest.mark.parametrize("word", ["Cafe\u0301", "cafe\u0323\u0301", "\u0915\u093f\u0938\u0947", "\u2764\ufe0f"])
def test_a_token_keeps_the_marks_that_the_tokenizer_drops(tokenizer, word):
    text = f"{word}. {word}"
    ((_, offsets),) = tokenizer.encode_with_offsets([text])
    assert [text[start:end] for start, end in offsets] == [word, ".", word]


def test_a_short_word_table_gets_no_id_beyond_it(vocab_file, tokenizer, caplog):
    short = data.Tokenizer(vocab_file, vocab_size=len(TOKENS) - 1)
    assert spell(short.encode(["w98 w99"])[0]) == "w98 [UNK]"
    assert f"vocab_size is {len(TOKENS) - 1}" in caplog.text
    with pytest.raises(UserError, match="vocab_size is 50"):
        tokenizer.check_fits(data.Shape(vocab_size=50))


def test_a_vocabulary_from_windows_has_the_same_ids(tmp_path, tokenizer):
    (tmp_path / "v").write_bytes((" \r\n".join(TOKENS) + "\r\n\r\n").encode("utf-8-sig"))
    other = data.Tokenizer(tmp_path / "v")
    assert len(other) == len(tokenizer) and other.id_of("[PAD]") == 0
    assert spell(other.encode(["playing w99"])[0]) == "play ##ing w99"


@pytest.mark.parametrize("text, message", [("[CLS]\n\n[SEP]\n", "line 2 is blank"), ("a\nb\n", r"has no \[CLS\]")])
def test_bad_vocabularies(tmp_path, text, message):
    (tmp_path / "v").write_text(text)
    with pytest.raises(UserError, match=message):
        data.Tokenizer(tmp_path / "v")


def test_a_release_of_the_library_without_offsets_is_refused(vocab_file, monkeypatch):
    monkeypatch.setattr("tokenizers.Encoding", object)
    with pytest.raises(UserError, match="pip install 'tokenizers<1'"):
        data.Tokenizer(vocab_file)
