"""Plain text for pre-training: a sentence on each line, and a blank line between documents."""

import itertools
from typing import Dict, Iterable, Iterator, List, Optional, Sequence

import numpy as np

from bert.data.paths import Patterns, find_files
from bert.data.pretraining.layouts import PretrainingArrays
from bert.data.pretraining.masking import Masking, Symbols, mask_pairs, seeded, sentence_pairs
from bert.data.pretraining.records import write_examples
from bert.data.shape import SPECIAL_SLOTS, Shape
from bert.data.source import Arrays, Source
from bert.data.tokenizer import Tokenizer
from pipestages.base.filesystem.files import move_folder, partial_name
from pipestages.base.filesystem.lines import read_lines
from pipestages.base.filesystem.paths import PathLike, as_path, remove_folder
from pipestages.base.notices import report_once
from pipestages.errors import UserError

Lines = List[str]

# Both count characters times duplicate_factor, which is what memory grows with: about 4 bytes for each.
_SHARD_SIZE = 30_000_000
_MAX_IN_MEMORY = 100_000_000
_PARTS_IN_AN_EXAMPLE = 4


def pretraining_text(
    patterns: Patterns, tokenizer: Tokenizer, shape: Shape, masking: Optional[Masking] = None
) -> Source:
    """A source of pre-training examples from a small corpus, made in memory.

    Args:
        patterns: the text files: comma-separated globs, or a list; a folder means its `.txt` files.
        tokenizer: turns text into ids.
        shape: the sizes that the examples must fit.
        masking: how text becomes examples; None is `Masking()`.
    """
    masking = masking or Masking()
    files = find_files(patterns, "*.txt")
    size, limit = sum(as_path(file).stat().st_size for file in files), _MAX_IN_MEMORY // masking.duplicate_factor
    if size > limit:
        raise UserError(
            f"{_names(files)}: {size:,} bytes of text is too much to mask in memory; the limit is {limit:,}. "
            "Write records first, with `python -m bert.data pretraining`."
        )
    examples = _examples(list(map(list, _documents(files))), tokenizer, shape, masking, seeded(masking.seed))
    if not len(examples["input_ids"]):
        raise UserError(f"There is no text in {_names(files)}.")
    return PretrainingArrays(examples)


def write_pretraining_records(
    patterns: Patterns,
    folder: PathLike,
    tokenizer: Tokenizer,
    shape: Shape,
    masking: Optional[Masking] = None,
    held_out: float = 0.0,
) -> Dict[str, int]:
    """Write a corpus of any size as `train-00000.tfrecord` and so on, and return each split's number of examples.

    Args:
        patterns: the text files: comma-separated globs, or a list; a folder means its `.txt` files.
        folder: a new or empty folder. It gets its files only once all are complete.
        tokenizer: turns text into ids.
        shape: the sizes that the examples must fit.
        masking: how text becomes examples; None is `Masking()`.
        held_out: the fraction of documents, evenly spread, that goes to `held-out-00000.tfrecord` and so on
            instead.
    """
    masking, folder, files = masking or Masking(), as_path(folder).resolve(), find_files(patterns, "*.txt")
    if not 0 <= held_out < 1:
        raise UserError(f"The held-out fraction is {held_out}, but must be at least 0 and less than 1.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is in use. Name a new or empty folder, so that no older records mix with these.")
    partial = partial_name(folder)
    counts = dict.fromkeys(["held-out", "train"] if held_out else ["train"], 0)
    try:
        partial.mkdir(parents=True)
        for split in counts:
            is_held_out = split == "held-out"
            documents = (d for n, d in enumerate(_documents(files)) if _is_held_out(n, held_out) == is_held_out)
            for number, shard in enumerate(_shards(documents, _SHARD_SIZE // masking.duplicate_factor)):
                examples = _examples(shard, tokenizer, shape, masking, seeded(masking.seed, number, is_held_out))
                if len(examples["input_ids"]):
                    write_examples(str(partial / f"{split}-{number:05d}.tfrecord"), examples)
                    counts[split] += len(examples["input_ids"])
            if not counts[split] and is_held_out:
                raise UserError(
                    f"{_names(files)}: too few documents to hold out a fraction of {held_out}. "
                    "Raise the fraction, or put blank lines between the documents."
                )
            if not counts[split]:
                raise UserError(f"There is no text in {_names(files)}.")
        move_folder(partial, folder)
    except OSError as error:
        raise UserError(f"Cannot write {folder}: {error.strerror}.") from None
    finally:
        remove_folder(partial)
    return counts


def _documents(files: Sequence[str]) -> Iterator[Iterator[str]]:
    """Each document's lines, which are read as they are taken."""
    for file in files:
        lines = map(str.strip, read_lines(file))
        yield from (group for has_text, group in itertools.groupby(lines, bool) if has_text)


def _is_held_out(number: int, fraction: float) -> bool:
    return int((number + 1) * fraction) > int(number * fraction)


def _shards(documents: Iterable[Iterable[str]], size: int) -> Iterator[List[Lines]]:
    """Groups of documents of about `size` characters. A short last group joins the one before it.

    Random second sentences come from the same group, so none may be small; and a document that is longer than a
    group is cut, so that memory stays bounded.
    """
    full: List[Lines] = []
    filling: List[Lines] = []
    filled = 0
    for document in documents:
        lines, measured = itertools.tee(document)
        places = itertools.accumulate(map(len, measured))
        for _, piece in itertools.groupby(zip(places, lines), lambda entry: entry[0] // size):
            filling.append([line for _, line in piece])
            filled += sum(map(len, filling[-1]))
            if full and filled >= size // 2:
                yield full
                full = []
            if filled >= size:
                full, filling, filled = filling, [], 0
    if full or filling:
        yield full + filling


def _examples(
    texts: Sequence[Lines], tokenizer: Tokenizer, shape: Shape, masking: Masking, random: np.random.RandomState
) -> Arrays:
    shape.check_pretraining()
    tokenizer.check_fits(shape)
    segment = tokenizer.second_segment(shape)
    symbols = Symbols(tokenizer.cls_id, tokenizer.sep_id, tokenizer.mask_id(), tokenizer.word_ids(), segment)
    sentences = iter(tokenizer.encode([line for lines in texts for line in lines]))
    room = shape.seq_length - SPECIAL_SLOTS
    documents = [
        [part for ids in itertools.islice(sentences, len(lines)) for part in _parts(ids, room)] for lines in texts
    ]
    documents = [document for document in documents if document]
    if len(documents) == 1:
        report_once(
            "Some of the text is one long document, so its 'random' next sentences come from that same document. "
            "Put a blank line between documents."
        )
    if documents and all(len(document) == 1 for document in documents):
        report_once(
            "Every document is a single line, so no example has a true next sentence. "
            "Put each sentence on its own line, and blank lines only between documents."
        )
    return mask_pairs(sentence_pairs(documents, shape, masking, random), symbols, shape, masking.masked_lm_prob, random)


def _parts(ids: np.ndarray, room: int) -> List[np.ndarray]:
    """A line as sentences. One that no example could hold, such as a paragraph, is divided, or most would be lost."""
    step = max(1, room // _PARTS_IN_AN_EXAMPLE) if len(ids) > room else room
    return [ids[start : start + step] for start in range(0, len(ids), step)]


def _names(files: Sequence[str]) -> str:
    return files[0] if len(files) == 1 else f"{files[0]} and {len(files) - 1} more"
