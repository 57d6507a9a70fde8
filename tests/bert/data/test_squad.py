import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bert import data
from pipestages.errors import UserError
from pipestages.run import Mode
from pipestages.run.job import load_model
from tests.bert.data.conftest import TOKENS, spell, words

SHAPE = data.Shape(seq_length=10, vocab_size=len(TOKENS))
PASSAGE = "W0 w1 Café,  PLAYING w6 w7 w8 w9"  # Ten tokens; with one in the question, a window holds six.


def entry(id, answer=None, **more):
    answers = [{"text": answer, "answer_start": PASSAGE.find(answer)}] if answer else []
    return {"id": id, "question": "w50", "answers": answers, **more}


def squad(*entries):
    return json.dumps({"data": [{"paragraphs": [{"context": PASSAGE, "qas": entries}]}]}, indent=1)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **options):
        (tmp_path / "squad.json").write_bytes(text.encode(encoding))
        return data.read_squad(tmp_path / "squad.json", **options)

    return read


@pytest.fixture
def windows(tokenizer):
    """Tokens 0 to 5 and 4 to 9, each from slot 3."""
    return data.SquadWindows([data.Question("q", "w50", PASSAGE)], tokenizer, SHAPE, doc_stride=4)


def decode(windows, starts, ends, **options):
    logits = np.full((2, 2, 10), -50.0)
    for side, peaks in enumerate([starts, ends]):
        for place, value in peaks.items():
            logits[side][place] = value
    return data.decode_answers(windows, *logits, data.Decoding(**options))["q"]


def test_windows_and_their_targets(read, tokenizer):
    text = squad(entry("a", "Café,  PLAY"), entry("b", "PLAYING"), entry("c", is_impossible=True, question="w50 w51"))
    questions = read(text, version_2_with_negative=True, training=True)
    rows = data.SquadWindows(questions, tokenizer, data.Shape(11, len(TOKENS)), 4, max_query_length=1).arrays()
    assert [spell(ids) for ids in rows["input_ids"]] == 3 * [
        "[CLS] w50 [SEP] w0 w1 cafe , play ##ing w6 [SEP]",
        "[CLS] w50 [SEP] play ##ing w6 w7 w8 w9 [SEP] [PAD]",
    ]
    assert rows["segment_ids"][1].tolist() == [0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 0]
    assert rows["input_mask"][1].tolist() == 10 * [1] + [0]
    assert rows["start_positions"].tolist() == [5, 0, 7, 3, 0, 0]
    assert rows["end_positions"].tolist() == [7, 0, 8, 4, 0, 0]
    assert rows["unique_ids"].tolist() == list(range(10**9, 10**9 + 6))


@given(length=st.integers(0, 30), stride=st.integers(1, 9), token=st.integers(0, 29))
def test_every_token_can_be_the_answer(tokenizer, length, stride, token):
    windows = data.SquadWindows([data.Question("q", "w50", words(0, length))], tokenizer, SHAPE, stride)
    logits = np.zeros((len(windows), 10))
    token %= max(1, length)
    for row, start, size, slot in windows.windows[0]:
        if start <= token < start + size:
            logits[row, slot + token - start] = 1
    assert data.decode_answers(windows, logits, logits)["q"].text == (f"w{token}" if length else "")


def test_an_answer_is_the_passages_own_characters(windows):
    answer = decode(windows, {(0, 5): 2, (0, 1): 9}, {(0, 8): 2, (0, 6): 1, (0, 4): 3, (0, 9): 9})
    assert [candidate.text for candidate in answer.candidates[:2]] == ["Café,  PLAYING", "Café,"]
    assert answer.text == "Café,  PLAYING"
    assert answer.candidates[0].probability == pytest.approx(1 / (1 + np.exp(-1)))


def test_limits_on_spans(windows):
    assert decode(windows, {(0, 5): 2}, {(0, 8): 2, (0, 7): 1}, max_answer_length=3).text == "Café,  PLAY"
    # "ING" is the last token of window 0 and the second of window 1, so only window 1 may start an answer there.
    assert decode(windows, {(0, 8): 9, (1, 4): 1}, {(0, 8): 9, (1, 5): 1}).text == "ING w6"
    assert decode(windows, {(0, 1): 9, (1, 1): 9}, {}, n_best_size=1).text == ""


def test_no_answer_and_the_output_files(windows, tmp_path):
    peaks = {(0, 0): 9, (1, 0): 2, (0, 3): 1.5}
    assert decode(windows, peaks, peaks, version_2_with_negative=True, null_score_diff_threshold=1).text == "W0"
    data.write_answers({"q": decode(windows, peaks, peaks)}, tmp_path / "1")
    data.write_answers({"q": decode(windows, peaks, peaks, version_2_with_negative=True)}, tmp_path / "2", True)
    files = {f"{path.parent.name}/{path.stem}": json.loads(path.read_text())["q"] for path in tmp_path.glob("*/*")}
    assert files.pop("1/predictions") == "W0" and files.pop("2/null_odds") == 1
    chance = pytest.approx(1 / (1 + np.exp(-1)))
    assert files.pop("2/predictions") == {"prediction_text": "", "no_answer_probability": chance}
    assert files.pop("2/best_predictions")[0] == {"text": "", "start_logit": 2, "end_logit": 2, "probability": chance}
    assert list(files) == ["1/best_predictions"]


def test_logits_that_are_not_finite_or_do_not_fit_are_refused(windows):
    with pytest.raises(UserError, match="question q are not finite"):
        decode(windows, {(1, 4): np.nan}, {})
    with pytest.raises(ValueError, match=r"not \(2, 10\)"):
        data.decode_answers(windows, np.zeros((3, 10)), np.zeros((3, 10)))


def test_metrics():
    cases = [(("x", "The  Cat!"), "cat"), (("big red cat",), "a red red dog"), ((), ""), ((), "cat"), (None, "cat")]
    questions = [data.Question(str(n), "", "", references) for n, (references, _) in enumerate(cases)]
    answers = {str(n): data.Answer(text, (), 0) for n, (_, text) in enumerate(cases)}
    assert data.squad_metrics(questions[:2], answers) == pytest.approx({"exact_match": 50, "f1": 200 / 3})
    assert data.squad_metrics(questions[4:], answers) == {}
    expected = {"exact_match": 50, "f1": 175 / 3, "has_answer_exact_match": 50, "has_answer_f1": 200 / 3}
    expected.update(no_answer_exact_match=50, no_answer_f1=50)
    assert data.squad_metrics(questions, answers) == pytest.approx(expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(read, encoding):
    clean = squad(entry("7", "w1", is_impossible=False))
    saved = clean.replace(": 3", ': "3"').replace("false", '"FALSE"').replace('"7"', "7").replace("context", "Context")
    assert read(saved.replace("\n", "\r\n"), encoding, training=True) == read(clean, training=True)


FLAT = [
    {"id": id, "title": "T", "context": PASSAGE, "question": "w50", "answers": {"text": texts, "answer_start": starts}}
    for id, texts, starts in [("a", ["w1"], [3]), ("b", [], [])]
]


@pytest.mark.parametrize(
    "text",
    ["\n".join(map(json.dumps, FLAT)) + "\n\n", json.dumps(FLAT), json.dumps({"data": FLAT})]
    + [json.dumps(json.loads(squad(entry("a", "w1"), entry("b")))["data"])],
    ids=["lines", "list", "data", "articles"],
)
def test_flat_files_hold_the_same_questions(read, text):
    options = {"version_2_with_negative": True, "training": True}
    assert read(text, **options) == read(squad(entry("a", "w1"), entry("b")), **options)


def test_a_cut_question_and_an_answer_beyond_every_window_are_reported(read, tokenizer, caplog):
    questions = read(squad(entry("a", "w1"), entry("b", PASSAGE), entry("c", "w1", question="w50 w51")))
    data.SquadWindows(questions, tokenizer, SHAPE, 4, max_query_length=1)
    assert (
        "1 questions, first b, have an answer that no" in caplog.text and "1 questions, first c, are cut" in caplog.text
    )


@pytest.mark.parametrize("stated, expected", [(None, 100), (False, 0)])
def test_scoring_allows_no_answer_if_the_file_does(read, vocab_file, tmp_path, stated, expected):
    read(squad(entry("a", is_impossible=True)))
    files = {"predict_file": tmp_path / "squad.json", "vocab_file": vocab_file, "version_2_with_negative": stated}
    model = load_model({"model": "bert", "task": "SQuAD", "seq_length": 16, **files})
    logits = np.eye(16)[[0] * len(model._task.source(Mode.EVAL))]
    assert model.metrics({"start_logits": logits, "end_logits": logits}, tmp_path)["exact_match"] == expected


def test_empty_answers_mean_unanswerable_only_beside_answered_questions(read):
    assert read(squad(entry("a", "w1"), entry("b")), version_2_with_negative=True)[1].references == ()
    assert read(squad(entry("a"), entry("b")), version_2_with_negative=True)[1].references is None


def test_evaluation_tolerates_a_wrong_offset(read):
    assert read(squad(entry("a", answers=[{"text": "Café, PLAY", "answer_start": 0}])))[0].span == (6, 17)


@pytest.mark.parametrize(
    "text, message",
    [
        (squad(entry("a", answers=[{"text": "cat", "answer_start": 0}])), r"\(id a\), answer 1: 'cat' is not in its"),
        (squad(entry("a", answers=[{"text": "w1", "answer_start": 0}])), "has 'W0'. The nearest 'w1' starts at 3"),
        (squad(entry("a", "w1"), entry("a", "w1")), r"question 2 \(id a\): an earlier question has this id"),
        (squad(entry("a", is_impossible=True)), "question a is unanswerable.*version_2_with_negative"),
        (squad(entry("a", "w1", is_impossible=True)), "is_impossible is true, yet"),
        (squad(entry("a")), "question a has no answer to train on"),
        (squad(entry("a", "w1"))[:-40], r"line \d+, column \d+: the file is truncated"),
        (squad(entry("a", "w1")).replace("context", "contxt"), "paragraph 1: 'context' is missing. Is 'contxt'"),
        (squad(), "holds no questions"),
        ('{"data": [], "Data": [1]}', "the key 'Data' twice"),
        ("[" * 100000, "nested"),
    ],
    ids=range(11),
)
@pytest.mark.usefixtures("no_finalizers")
def test_bad_files_are_named(read, text, message):
    with pytest.raises(UserError, match=f"squad.json.*{message}"):
        read(text, training=True)


KEYS = st.sampled_from(["id", "question", "answers", "text", "answer_start", "is_impossible"])
VALUES = st.recursive(
    st.sampled_from([None, True, -1, 3, 1.5, "", "w1"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@given(changes=st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_question_is_read_or_refused(tmp_path_factory, changes):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(squad({**entry("a", "w1"), **changes}))
    try:
        assert data.read_squad(path)[0].passage == PASSAGE
    except UserError as error:
        assert "any.json, article 1, paragraph 1, question 1" in str(error)


def test_every_answer_in_xquad_is_where_the_file_says(shared_data):
    questions = data.read_squad(shared_data / "xquad" / "xquad.en.json", training=True)
    assert len(questions) == 1190
    assert all(question.passage[slice(*question.span)] == question.references[0] for question in questions)
