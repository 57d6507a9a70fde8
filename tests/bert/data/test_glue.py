import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bert import data
from pipestages.base.filesystem.paths import as_path
from pipestages.errors import UserError
from tests.bert.data.conftest import TOKENS, spell, words
from tests.places import address

MNLI = (
    "index promptID pairID genre sentence1_binary_parse sentence2_binary_parse sentence1_parse sentence2_parse "
    "sentence1 sentence2"
)
STSB = "index genre filename year old_index source1 source2 sentence1 sentence2"
PAIR_TEST = ("index sentence1 sentence2", "7 A B")
# For each task: the dev header and row, the label, and the test header and row. Spaces stand for tabs.
LAYOUTS = {
    "cola": ("", "gj04 1  A", 1, "index sentence", "7 A"),
    "sst2": ("sentence label", "A 1", 1, "index sentence", "7 A"),
    "mrpc": ("Quality #1~ID #2~ID #1~String #2~String", "1 5 6 A B", 1, "index x y #1~String #2~String", "7 5 6 A B"),
    "qqp": ("id qid1 qid2 question1 question2 is_duplicate", "0 5 6 A B 1", 1, "id question1 question2", "7 A B"),
    "stsb": (f"{STSB} score", "0 g f y 1 s s A B 3.500", 3.5, STSB, "7 g f y 1 s s A B"),
    "mnli": (f"{MNLI} label1 gold_label", "0 1 1 g p p p p A B entailment neutral", 2, MNLI, "7 1 1 g p p p p A B"),
    "qnli": ("index question sentence label", "0 A B not_entailment", 1, "index question sentence", "7 A B"),
    "rte": ("index sentence1 sentence2 label", "0 A B entailment", 0, *PAIR_TEST),
    "wnli": ("index sentence1 sentence2 label", "0 A B 1", 1, *PAIR_TEST),
    "ax": (None, None, None, *PAIR_TEST),
}
LAYOUTS["mnli-mm"] = LAYOUTS["mnli"]
SST2 = 'sentence\tlabel\nw1, "w2\t1\n"w3"\t0\n'


@pytest.fixture
def read(tmp_path):
    def read(name, text, split="dev", encoding="utf-8"):
        suffix = {"mnli": "_matched", "mnli-mm": "_mismatched"}.get(name, "")
        (tmp_path / f"{split}{suffix}.tsv").write_bytes(text.encode(encoding))
        return data.read_glue(data.glue_task(name), tmp_path, split)

    return read


def tabs(*lines):
    return "".join(line.replace(" ", "\t").replace("~", " ") + "\n" for line in lines)


@pytest.mark.parametrize("name", data.GLUE_TASKS)
@pytest.mark.parametrize("header", [str, lambda names: " ".join("other" for _ in names.split()), lambda names: ""])
def test_every_task_reads_by_name_and_by_place(read, name, header):
    dev_header, dev_row, label, test_header, test_row = LAYOUTS[name]
    texts = (["A"], ["B"]) if "B" in test_row else (["A"],)
    test = read(name, tabs(header(test_header), test_row), "test")
    assert (test.texts, test.labels, test.indices) == (texts, None, [7])
    if dev_row:
        dev = read(name, tabs(header(dev_header), dev_row))
        assert (dev.texts, dev.labels.tolist()) == (texts, [label])


def test_task_names():
    assert data.glue_task("STS-B").num_labels == 1 and data.glue_task("MNLI_mm").num_labels == 3
    with pytest.raises(UserError, match="Did you mean 'sst2'"):
        data.glue_task("sst")


def spreadsheet(quoting):
    text = io.StringIO()
    csv.writer(text, "excel-tab", quoting=quoting).writerows(line.split("\t") for line in SST2.splitlines())
    return text.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        SST2,
        SST2.replace("\n", "\t\t\r\n\t\t\t\r\n"),
        "Reviews\n\n" + SST2.replace("label", " Label ").replace("\t1", "\t1.0").rstrip(),
        '\tlabel\tsentence\n0\t1\tw1, "w2\n1\t0\t"w3"\n',
        spreadsheet(csv.QUOTE_MINIMAL),
        spreadsheet(csv.QUOTE_ALL),
    ],
)
def test_a_file_as_people_save_it(read, text, encoding):
    rows = read("sst2", text, encoding=encoding)
    assert rows.texts == (['w1, "w2', '"w3"'],) and rows.labels.tolist() == [1, 0]


def test_a_remark_in_quotes_keeps_them(read):
    assert read("sst2", 'sentence\tlabel\n"w1"\t1\nw2\x85w3\t0\n').texts == (['"w1"', "w2\x85w3"],)


CELLS = st.lists(st.sampled_from(["w1", "w2 ", ",", ";", '"', "\t", "\n", "\r\n"]), max_size=5).map("".join)


@pytest.mark.parametrize("delimiter", "\t,;")
@given(rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=3), quoting=st.sampled_from([0, 1, 2]))
def test_any_table_of_the_csv_module_reads_back(tmp_path_factory, delimiter, rows, quoting):
    folder, rows = tmp_path_factory.getbasetemp(), [("a" + first, "b" + second, 1) for first, second in rows]
    with open(str(folder / "dev.tsv"), "w", newline="") as file:
        header = ("question1", "question2", "is_duplicate")
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([header, *rows])
    texts = data.read_glue(data.glue_task("qqp"), folder, "dev").texts
    assert list(zip(*texts)) == [tuple(cell.replace("\r", "").strip() for cell in row[:2]) for row in rows]


def test_marks_in_two_whole_rows_are_text(read, caplog):
    assert read("sst2", 'sentence\tlabel\n"w1\t1\nw2"\t0\n').texts == (['"w1', 'w2"'],)
    assert "taken as text" in caplog.text


@pytest.mark.parametrize("kind", ["local", "file", "ram"])
def test_the_files_of_the_datasets_library_are_read_from_any_place(tmp_path, kind):
    folder = as_path(address(kind, tmp_path))
    folder.mkdir()
    (folder / "Validation.csv").write_bytes(b'sentence1,sentence2,label,idx\n"A, a",B,not_equivalent,5\n')
    (folder / "test.csv").write_bytes(b"sentence1,sentence2,label,idx\nA,B,-1,5\n")
    dev, test = (data.read_glue(data.glue_task("mrpc"), str(folder), split) for split in ("dev", "test"))
    assert (dev.texts, dev.labels.tolist(), test.indices) == ((["A, a"], ["B"]), [0], [5])
    assert data.write_glue_predictions(test, [[0, 1]], f"{folder}/out/p.tsv").read_text() == "index\tprediction\n5\t1\n"


def test_texts_to_label_need_no_numbers(read):
    rows = read("sst2", "text\nw1, w2\nw3\n", "test")
    assert (rows.texts, rows.indices) == ((["w1, w2", "w3"],), [0, 1])


def test_loose_labels(read):
    assert read("sst2", tabs("sentence label", "A Positive")).labels.tolist() == [1]
    assert read("rte", tabs("0 A B Not~Entailment")).labels.tolist() == [1]
    assert read("stsb", tabs("A B 3,5")).labels.tolist() == [3.5]


def test_qqp_leaves_out_short_rows_and_says_so(read, caplog):
    header, row = LAYOUTS["qqp"][:2]
    assert len(read("qqp", tabs(header, row, "1 5 6 broken", "0 5 6 A  0"))) == 2
    assert "left out 1 short rows, the first on line 3" in caplog.text


@pytest.mark.parametrize(
    "name, text, split, message",
    [
        ("sst2", SST2 + "\nw4\nw5\t1\n", "dev", "line 5: 1 column is too few"),
        ("qqp", tabs(*LAYOUTS["qqp"][:2], "1 5"), "dev", "line 3: 2 columns are too few.*truncated"),
        ("sst2", SST2 + "w4\tw5\t1\n", "dev", "line 4: 3 columns are too many"),
        ("sst2", SST2 + "w4\t2\n", "dev", "line 4: column 2 is '2', but the labels of sst2 are 0, 1"),
        ("cola", tabs("x 2  A", "x 1  A"), "dev", "line 1: column 2 is '2'"),
        ("cola", tabs("x yes  A", "x 1  A"), "dev", "line 1: column 2 is 'yes'"),
        ("stsb", tabs("A B 1", "A B nan"), "dev", "line 2: .* from 0 to 5"),
        ("sst2", SST2.replace("\t", "|"), "dev", "line 1: .*Separate the columns with tabs"),
        ("sst2", 'sentence,label\nw1,1\n"w2,0\nw3,1\n', "dev", "line 3: .*lack its closing mark"),
        ("sst2", 'sentence\tlabel\n"w1\nw2"\t1\nw3\t7\n', "dev", "line 4: column 2 is '7'"),
        ("sst2", "w0\t1\n" + SST2, "dev", "line 1: this is an example, but the header is below it"),
        ("stsb", tabs("genre sentence2 score", "news B 1"), "dev", "line 1: these are not the columns of stsb"),
        ("sst2", "sentence\tlabel\n\t1\n", "dev", "column 1 should hold text"),
        ("sst2", "index\tsentence\nw1\tw2\n", "test", "line 2: .*a test file has the row's number there"),
        ("sst2", "sentence\tlabel\n", "train", "holds no examples"),
    ],
)
def test_bad_files_are_named(read, name, text, split, message):
    with pytest.raises(UserError, match=f"{split}.tsv.*{message}"):
        read(name, text, split)


def test_examples_trim_the_longer_text(read, tokenizer, caplog):
    shape = data.Shape(seq_length=8, vocab_size=len(TOKENS))
    pairs = data.glue_examples(read("stsb", f"w0 w1\t{words(2, 9)}\t0.5\nw1\t\t5\n"), tokenizer, shape).arrays()
    assert [spell(ids) for ids in pairs["input_ids"]] == [
        "[CLS] w0 w1 [SEP] w2 w3 w4 [SEP]",
        "[CLS] w1 [SEP] [SEP] [PAD] [PAD] [PAD] [PAD]",
    ]
    assert pairs["segment_ids"].tolist() == [[0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 0, 0, 0, 0]]
    assert pairs["label_ids"].tolist() == [0.5, 5] and "1 of 2 examples are cut" in caplog.text
    single = data.glue_examples(read("sst2", f"{words(0, 9)}\t1\nw1\t0\n"), tokenizer, shape).arrays()
    assert spell(single["input_ids"][0]) == "[CLS] w0 w1 w2 w3 w4 w5 [SEP]" and not single["segment_ids"].any()
    assert single["input_mask"].sum(1).tolist() == [8, 3]


def test_official_metrics(read):
    pytest.importorskip("sklearn")
    logits = np.eye(2)[[1, 1, 0, 0, 0]]
    cola = read("cola", tabs(*(f"x {label}  A" for label in "11100")))
    assert data.glue_metrics(cola, logits) == pytest.approx({"matthews_correlation": 2 / 3, "accuracy": 0.8})
    mrpc = read("mrpc", tabs(*(f"{label} 1 2 A B" for label in "10110")))
    assert data.glue_metrics(mrpc, logits) == pytest.approx({"f1": 0.4, "accuracy": 0.4})
    stsb = read("stsb", tabs("A B 1", "A B 2", "A B 3"))
    assert data.glue_metrics(stsb, [[0], [1], [8]]) == pytest.approx({"pearson": 4 / 19**0.5, "spearman": 1})
    assert data.glue_metrics(stsb, [1, 1, 1]) == {}
    with pytest.raises(UserError, match="example 2 of .*dev.tsv are not finite"):
        data.glue_metrics(stsb, [1, np.nan, 1])


def test_predictions_keep_the_files_indices(read, tmp_path):
    text = tabs("index sentence1 sentence2", "4 A B", "9 A B")
    path = data.write_glue_predictions(read("ax", text, "test"), np.eye(3)[[2, 0]], tmp_path / "out" / "a.tsv")
    assert path.read_text() == tabs("index prediction", "4 neutral", "9 contradiction")
    data.write_glue_predictions(read("stsb", text, "test"), [-0.2, 3.14159], path)
    assert path.read_text() == tabs("index prediction", "4 0.000", "9 3.142")


def test_real_reviews_with_stray_quotes(shared_data):
    task, folder = data.glue_task("sst2"), shared_data / "sentiment-sst2-format"
    train, dev, test = (data.read_glue(task, folder, split) for split in ("train", "dev", "test"))
    assert (len(train), len(dev)) == (2379, 600) and dev.texts == test.texts
