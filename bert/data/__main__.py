"""`python -m bert.data`: write pre-training records from text."""

import argparse
import logging
import os
import sys
from typing import Any, Optional, Sequence

from bert.config import from_config
from bert.data import Masking, Shape, Tokenizer, write_pretraining_records
from pipestages.base import values
from pipestages.errors import UserError


def main(arguments: Optional[Sequence[str]] = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        _write(options)
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted; nothing was written.", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bert.data", description="Prepare data for BERT.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    commands.required = True
    summary = "Write TFRecords from text that has a sentence on each line and a blank line between documents."
    add = commands.add_parser("pretraining", help=summary, description=summary).add_argument

    def number(flag: str, default: float, meaning: str) -> None:
        add(flag, type=type(default), default=default, metavar="N", help=f"{meaning} (default: {default})")

    add("text", nargs="+", metavar="TEXT", help="text files, globs, or folders of .txt files")
    add("--vocab-file", required=True, metavar="FILE", help="a vocab.txt, a tokenizer.json, or a model with either")
    add("--output", required=True, metavar="DIR", help="a new or empty folder")
    add("--static-mask", action="store_true", help="write Graphcore's layout, with the masked tokens first")
    case: Any = {"dest": "do_lower_case", "action": "store_const"}
    add("--cased", const=False, help="keep capitals and accents (default: as the vocabulary does)", **case)
    add("--uncased", const=True, help="lower the case, even with a cased vocabulary", **case)
    add("--vocab-size", type=int, metavar="N", help="use only the first N tokens, for a model with a shorter table")
    number("--seq-length", Shape.seq_length, "tokens in an example")
    number("--max-predictions-per-seq", Shape.max_predictions_per_seq, "the most masked tokens in an example")
    number("--held-out", 0.0, "the fraction of documents to keep apart, in held-out-*.tfrecord")
    number("--masked-lm-prob", Masking.masked_lm_prob, "the fraction of tokens to mask")
    number("--short-seq-prob", Masking.short_seq_prob, "the fraction of examples that are made shorter")
    number("--duplicate-factor", Masking.duplicate_factor, "how many times to use the text, with new masks")
    number("--seed", Masking.seed, "fixes every random choice")
    return parser


def _write(options: argparse.Namespace) -> None:
    masking = from_config(Masking, vars(options))
    tokenizer = Tokenizer(values.path(options.vocab_file), options.do_lower_case, options.vocab_size)
    tables = {"vocab_size": len(tokenizer), "max_position_embeddings": options.seq_length}
    shape = from_config(Shape, {**vars(options), **tables})
    counts = write_pretraining_records(options.text, options.output, tokenizer, shape, masking, options.held_out)
    for split, count in counts.items():
        print(f"{count:,} examples in {os.path.join(options.output, split)}-*.tfrecord")
    print(
        f"Read them with seq_length {shape.seq_length}, max_predictions_per_seq {shape.max_predictions_per_seq}, "
        f"static_mask {str(shape.static_mask).lower()} and a vocab_size of at least {shape.vocab_size}."
    )


if __name__ == "__main__":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # Or it warns when TensorFlow 1.15 forks as it loads.
    logging.getLogger("pipestages").addHandler(logging.StreamHandler())
    sys.exit(main())
