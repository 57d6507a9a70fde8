"""Each reader on a usual input and on ten times as much: its CPU time and its peak memory, in a process of its own."""

import concurrent.futures
import io
import json
import multiprocessing
import resource
import shutil
import struct
import time
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, Tuple

import numpy as np
import psutil
from PIL import Image

from bert import data
from bert.data.pretraining.records import write_examples
from pipestages.errors import UserError
from pipestages.tfcompat import tf
from resnet.data.catalogue import open_source

HEADER = ("Reader", "Usual input", "On disk, MB", "CPU s", "At ten times", "Peak MB", "At ten times")
LIMITS_HEADER = ("Past a limit", "Refused after, CPU s", "Peak MB")
_WORDS = [f"w{number}" for number in range(5000)]


class Case(NamedTuple):
    """`write` makes `usual` of `unit` in a folder, and `read` makes them ready for training."""

    usual: int
    unit: str
    write: Callable[[Path, int], None]
    read: Callable[[Path], Any]


def _sentences(count: int, words: int) -> List[str]:
    draws = np.random.RandomState(0).randint(len(_WORDS), size=(count, words))
    return [" ".join(_WORDS[number] for number in row) for row in draws]


def _tokenizer(folder: Path) -> data.Tokenizer:
    return data.Tokenizer(folder.parent / "vocab.txt")


def _write_table(folder: Path, count: int, cell: str = "{}") -> None:
    rows = (cell.format(text) + "\t1\n" for text in _sentences(count, 10))
    (folder / "train.tsv").write_text("sentence\tlabel\n" + "".join(rows))


def _read_table(folder: Path) -> Any:
    return data.glue_examples(data.read_glue(data.glue_task("sst2"), folder, "train"), _tokenizer(folder), data.Shape())


def _write_squad(folder: Path, count: int) -> None:
    paragraphs = []
    for number, passage in enumerate(_sentences(count // 5, 150)):
        answers = [{"text": passage.split()[0], "answer_start": 0}]
        questions = [{"id": f"{number}.{n}", "question": passage[:60], "answers": answers} for n in range(5)]
        paragraphs.append({"context": passage, "qas": questions})
    (folder / "train.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))


def _read_squad(folder: Path) -> Any:
    return data.SquadWindows(data.read_squad(folder / "train.json", training=True), _tokenizer(folder), data.Shape(384))


def _write_text(folder: Path, count: int) -> None:
    lines = (text + "\n" * (1 + (number % 20 == 19)) for number, text in enumerate(_sentences(count, 20)))
    (folder / "a.txt").write_text("".join(lines))


def _mask_text(folder: Path) -> Any:
    return data.pretraining_text(folder, _tokenizer(folder), data.Shape())


def _text_to_records(folder: Path) -> Any:
    return data.write_pretraining_records(folder / "a.txt", folder / "records", _tokenizer(folder), data.Shape())


def _write_repeated(path: Path, times: int) -> None:
    content = path.read_bytes()
    with path.open("wb") as file:
        file.writelines([content] * times)


def _write_records(folder: Path, count: int) -> None:
    write_examples(str(folder / "a.tfrecord"), data.generated("pretraining", data.Shape(), count=1000).arrays())
    _write_repeated(folder / "a.tfrecord", count // 1000)


def _read_an_epoch(folder: Path) -> None:
    source = data.pretraining_records(folder, data.Shape())
    with tf.Graph().as_default(), tf.Session() as session:
        iterator = tf.data.make_initializable_iterator(source.train_data(1000))
        batch = iterator.get_next()
        session.run(iterator.initializer)
        for _ in range(len(source) // 1000):
            session.run(batch)


def _write_idx(folder: Path, count: int) -> None:
    for name, shape in (("images", (count, 28, 28)), ("labels", (count,))):
        header = struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)
        (folder / f"train-{name}-idx{len(shape)}-ubyte").write_bytes(header + bytes(int(np.prod(shape))))


def _write_cifar(folder: Path, count: int) -> None:
    for number in range(1, 6):
        (folder / f"data_batch_{number}.bin").write_bytes(bytes(count // 5 * 3073))


def _small_jpeg() -> bytes:
    jpeg = io.BytesIO()
    Image.new("RGB", (8, 8)).save(jpeg, "JPEG")
    return jpeg.getvalue()


def _write_image_records(folder: Path, count: int) -> None:
    example, path = tf.train.Example(), folder / "train-00000-of-00001"
    example.features.feature["image/encoded"].bytes_list.value.append(_small_jpeg())
    example.features.feature["image/class/label"].int64_list.value.append(1)
    with tf.io.TFRecordWriter(str(path)) as records:
        records.write(example.SerializeToString())
    _write_repeated(path, count)


def _write_classes(folder: Path, count: int) -> None:
    jpeg = _small_jpeg()
    for label in range(10):
        (folder / str(label)).mkdir()
        for number in range(count // 10):
            (folder / str(label) / f"{number}.jpg").write_bytes(jpeg)


def _images(dataset: str) -> Callable[[Path], Any]:
    config = {"dataset": dataset, "num_classes": 10, "class_names": None}
    return lambda folder: open_source({**config, "data_dir": str(folder)}, training=True)


CASES = {
    "GLUE": Case(67_000, "rows", _write_table, _read_table),
    "GLUE, quoted": Case(67_000, "rows", lambda *where: _write_table(*where, '"{}\nw1"'), _read_table),
    "SQuAD": Case(88_000, "questions", _write_squad, _read_squad),
    "Text, in memory": Case(10_000, "lines", _write_text, _mask_text),
    "Text to records": Case(50_000, "lines", _write_text, _text_to_records),
    "Records, an epoch": Case(50_000, "examples", _write_records, _read_an_epoch),
    "IDX": Case(60_000, "images", _write_idx, _images("mnist")),
    "CIFAR-10": Case(50_000, "images", _write_cifar, _images("cifar-10")),
    "Image records": Case(128_000, "images", _write_image_records, _images("imagenet")),
    "Image folders": Case(13_000, "images", _write_classes, _images("folder")),
}
# A file of so many zeros, and the case whose reader meets it.
LIMITS: Dict[str, Tuple[str, int, str]] = {
    "A table of 2 GiB": ("train.tsv", 2 << 30, "GLUE"),
    "A SQuAD file of 2 GiB": ("train.json", 2 << 30, "SQuAD"),
    "1 GiB of text in memory": ("a.txt", 1 << 30, "Text, in memory"),
    "A line of 1 GiB": ("a.txt", 1 << 30, "Text to records"),
    "A CIFAR file of 5 GiB": ("data_batch_1.bin", 5 << 30, "CIFAR-10"),
}


def _measure(name: str, folder: Path) -> Tuple[float, float, str]:
    """CPU seconds, the megabytes by which the peak exceeds the memory at the start, and the refusal, if any."""
    start, memory, refusal = time.process_time(), psutil.Process().memory_info().rss, ""
    try:
        CASES[name].read(folder)
    except UserError as error:
        refusal = str(error)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return time.process_time() - start, (peak - memory) / 1e6, refusal


def _apart(name: str, folder: Path) -> Tuple[float, float, str]:
    """Measures in a new process, and removes the folder. A fork server's children inherit no peak from this one."""
    (folder.parent / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS]))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        result = pool.submit(_measure, name, folder).result()
    shutil.rmtree(folder)
    return result


def rows(scratch: Path, names: List[str]) -> Iterator[Tuple[str, ...]]:
    folder = scratch / "data"
    for name in names:
        case, results, sizes = CASES[name], [], []
        for factor in (1, 10):
            folder.mkdir()
            case.write(folder, factor * case.usual)
            sizes.append(sum(path.stat().st_size for path in folder.rglob("*")) / 1e6)
            results.append(_apart(name, folder))
        seconds, peaks, refusals = zip(*results)
        if any(refusals):
            raise RuntimeError(f"{name} was refused: {refusals}")
        figures = [*(f"{value:.2f}" for value in seconds), *(f"{value:,.0f}" for value in peaks)]
        yield (name, f"{case.usual:,} {case.unit}", f"{sizes[0]:,.0f}", *figures)


def limit_rows(scratch: Path) -> Iterator[Tuple[str, ...]]:
    folder = scratch / "data"
    for title, (file_name, size, name) in LIMITS.items():
        folder.mkdir()
        with (folder / file_name).open("wb") as file:
            file.truncate(size)
        seconds, peak, refusal = _apart(name, folder)
        if "limit" not in refusal:
            raise RuntimeError(f"{title} was not refused for its size: {refusal}")
        yield title, f"{seconds:.2f}", f"{peak:,.0f}"
