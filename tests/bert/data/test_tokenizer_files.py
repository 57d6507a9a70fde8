"""Each folder's expected tokens are those of `transformers`, which the last test checks where that is installed."""

import json

import pytest

from bert import data
from bert.data.tokenizer_files import read_tokenizer, write_tokenizer
from pipestages.base.filesystem.paths import as_path
from pipestages.errors import UserError
from tests.places import address

tokenizers = pytest.importorskip("tokenizers")

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "schon", "schön", "Schon", "Schön", "東", "京", "##京"]
WORDS += ["[", "]", "sep", "e1", "co", "##vid", "1", "<s>", "</s>"]
IDS, NEXT = {word: number for number, word in enumerate(WORDS)}, len(WORDS)
TEXT, PLAIN = "Schön 東京", "schon 東 京"
SETTINGS, SAVED = "tokenizer_config.json", "tokenizer.json"
FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": True, "special": False}


def saved(pair="[CLS] $A [SEP] $B:1 [SEP]:1", normalizer=None, added=(), side=None):
    """A tokenizer.json that the library itself has written, after a batch that was cut and padded."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(IDS, unk_token="[UNK]"))
    tokenizer.normalizer = normalizer or tokenizers.normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    ends = [(word, IDS[word]) for word in ("[CLS]", "[SEP]")]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("[CLS] $A [SEP]", pair, ends)
    tokenizer.add_tokens(list(added))
    tokenizer.enable_truncation(4, direction=side or "right")
    tokenizer.enable_padding(length=30)
    return json.loads(tokenizer.to_str())


CASED = saved(normalizer=tokenizers.normalizers.BertNormalizer(lowercase=False))
OWN = saved(normalizer=tokenizers.normalizers.Lowercase())
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
# The files beside config.json, a text, and its tokens. A folder without a tokenizer.json has a vocab.txt.
FOLDERS = {
    "no settings": ({}, TEXT, PLAIN),
    "cased": ({SETTINGS: {"do_lower_case": False}}, TEXT, "Schön 東 京"),
    "keeps accents": ({SETTINGS: {"strip_accents": False}}, TEXT, "schön 東 京"),
    "cased without accents": ({SETTINGS: {"do_lower_case": False, "strip_accents": True}}, TEXT, "Schon 東 京"),
    "whole Chinese words": ({SETTINGS: {"tokenize_chinese_chars": False}}, TEXT, "schon 東 ##京"),
    "settings of slow tokenizers": ({SETTINGS: {"do_basic_tokenize": False, "never_split": ["東京"]}}, TEXT, PLAIN),
    "a special token": ({}, "schon[SEP] [sep]", "schon [SEP] [ sep ]"),
    "split special tokens": ({SETTINGS: {"split_special_tokens": True}}, "[SEP]", "[ sep ]"),
    "other special tokens": ({"special_tokens_map.json": {"cls_token": "<s>", "sep_token": "</s>"}}, "</s>", "</s>"),
    "added_tokens.json": ({"added_tokens.json": {"covid": NEXT}}, "COVID1", "covid 1"),
    "added_tokens_decoder": (
        {SETTINGS: {"added_tokens_decoder": {NEXT: {**FLAGS, "content": "covid", "normalized": False}}}},
        "covid COVID",
        "covid co ##vid",
    ),
    "extra special tokens": ({SETTINGS: {"additional_special_tokens": ["[E1]"]}}, "[E1] [e1]", "[E1] [ e1 ]"),
    "tokenizer.json": ({SAVED: saved(added=["covid"])}, f"Covid {TEXT}", f"covid {PLAIN}"),
    "settings win": ({SAVED: CASED, SETTINGS: {"do_lower_case": True}}, TEXT, PLAIN),
    "as it is": ({SAVED: OWN, SETTINGS: {**GENERIC, "do_lower_case": False}}, TEXT, "schön 東 ##京"),
    "class in config.json": ({SAVED: CASED, "config.json": {"model_type": "bert", **GENERIC}}, TEXT, "Schön 東 京"),
    "no segments": ({SETTINGS: {"tokenizer_class": "DistilBertTokenizerFast"}}, TEXT, PLAIN),
    "named inputs": (
        {SAVED: OWN, SETTINGS: {**GENERIC, "model_input_names": ["input_ids", "token_type_ids"]}},
        "1",
        "1",
    ),
    "left": ({SETTINGS: {"truncation_side": "left"}}, TEXT, PLAIN),
    "left in tokenizer.json": ({SAVED: saved(side="left")}, TEXT, PLAIN),
}
WITHOUT_SEGMENTS = ("as it is", "class in config.json", "no segments")


def write(folder, files):
    folder = as_path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in {"config.json": {"model_type": "bert"}, **files}.items():
        (folder / name).write_bytes(json.dumps(content).encode())
    if SAVED not in files:
        (folder / "vocab.txt").write_bytes("\n".join(WORDS).encode())
    return str(folder)


def described(tokenizer, text):
    segment = tokenizer.second_segment(data.Shape())
    return tokenizer.encode([text])[0].tolist(), tokenizer.cls_id, tokenizer.sep_id, segment, tokenizer.truncates_left


@pytest.fixture(params=FOLDERS)
def case(request, tmp_path):
    """A folder, its export, a text, and what `described` should give."""
    name, (files, text, tokens) = request.param, FOLDERS[request.param]
    if name == "split special tokens" and not hasattr(tokenizers.Tokenizer, "encode_special_tokens"):
        pytest.skip("this release of tokenizers cannot split special tokens")
    folder, export = write(tmp_path / "model", files), write(tmp_path / "export", {})
    write_tokenizer(read_tokenizer(folder), tmp_path / "export", 512)
    ends = [IDS[word] for word in (("<s>", "</s>") if name == "other special tokens" else ("[CLS]", "[SEP]"))]
    ids = [IDS.get(token, NEXT) for token in tokens.split()]
    return folder, export, text, (ids, *ends, int(name not in WITHOUT_SEGMENTS), name.startswith("left"))


def test_a_folder_and_its_export_split_text_as_the_folder_says(case):
    folder, export, text, expected = case
    assert described(data.Tokenizer(folder), text) == described(data.Tokenizer(export), text) == expected


@pytest.mark.parametrize(
    "files, message",
    [
        ({SETTINGS: {"tokenizer_class": "BertJapaneseTokenizer"}}, "tokenizer_class BertJapaneseTokenizer"),
        ({SETTINGS: {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}}, "auto_map"),
        ({SETTINGS: {"padding_side": "left"}}, "padding_side 'left'"),
        ({SETTINGS: {"strip_accents": "maybe"}}, "strip_accents is 'maybe'"),
        ({SAVED: CASED}, "normalizer's lowercase is false"),
        ({SAVED: OWN}, 'normalizer\'s type is "Lowercase"'),
        ({SAVED: {"model": 3}}, "not laid out as"),
        ({"added_tokens.json": {"covid": NEXT + 5}}, f"'covid' the id {NEXT + 5}"),
        ({SAVED: {**OWN, "post_processor": None}, SETTINGS: GENERIC}, "post_processor .* a text"),
        ({SAVED: saved("[CLS] $A [SEP] [SEP] $B [SEP]"), SETTINGS: GENERIC}, "post_processor .* a pair"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        described(data.Tokenizer(write(tmp_path, files)), "")


@pytest.mark.parametrize("kind", ["local", "file", "ram"])
def test_a_tokenizer_json_is_read_as_it_is_from_any_place(tmp_path, kind):
    tokenizer = data.Tokenizer(write(address(kind, tmp_path), {SAVED: CASED}) + "/tokenizer.json")
    assert tokenizer.encode([TEXT])[0].tolist() == [IDS["Schön"], IDS["東"], IDS["京"]]
    assert (tokenizer.pad_id, tokenizer.mask_id()) == (1, 4)


def test_examples_have_the_folders_padding_segments_and_side(tmp_path):
    settings = {"tokenizer_class": "DistilBertTokenizer", "truncation_side": "left"}
    (tmp_path / "dev.tsv").write_text("schon 1 co\te1\t0\nco\te1\t0\n")
    rows = data.read_glue(data.glue_task("stsb"), tmp_path, "dev")
    shape = data.Shape(6, NEXT, type_vocab_size=1)
    arrays = data.glue_examples(rows, data.Tokenizer(write(tmp_path, {SETTINGS: settings})), shape).arrays()
    texts = [" ".join(WORDS[number] for number in ids) for ids in arrays["input_ids"]]
    assert texts == ["[CLS] 1 co [SEP] e1 [SEP]", "[CLS] co [SEP] e1 [SEP] [PAD]"] and not arrays["segment_ids"].any()


def test_transformers_agrees(case):
    *folders, text, expected = case
    for folder in folders:
        theirs = pytest.importorskip("transformers", minversion="5").AutoTokenizer.from_pretrained(folder)
        cls, *ids, sep = theirs(text)["input_ids"]
        segment = theirs("1", "1").get("token_type_ids", [0])[-1]
        assert (ids, cls, sep, segment, theirs.truncation_side == "left") == expected
