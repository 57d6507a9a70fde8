"""Which vocab.txt a run uses."""

from pathlib import Path
from typing import Optional

from bert.data import Tokenizer
from bert.weights.description import VOCABULARY, describe, refuse_mismatches
from pipestages.base.files import read_text
from pipestages.errors import UserError
from pipestages.run import Config
from pipestages.run.storage import hub


def find_vocabulary(source: Optional[str]) -> Optional[Path]:
    """The file that a `vocab_file` stands for, if it exists. That key may also name a model or its folder."""
    if source is None:
        return None
    if Path(source).is_dir() or (not source.lower().endswith(".txt") and hub.is_model(source)):
        return hub.find_file(source, VOCABULARY)
    return Path(source) if Path(source).is_file() else None


def load_tokenizer(config: Config) -> Tokenizer:
    """Refuses a vocabulary that gives words other ids than `init_checkpoint` was trained with."""
    if config["vocab_file"] is None:
        raise UserError("Text needs a vocabulary. Set vocab_file, or an init_checkpoint that comes with one.")
    path = find_vocabulary(config["vocab_file"])
    if path is None:
        raise UserError(f"vocab_file is {config['vocab_file']}, and there is no vocabulary there.")
    if config["init_checkpoint"] and "vocab_file" in config.given:
        theirs = find_vocabulary(describe(config["init_checkpoint"]).get("vocab_file")) or path
        pairs = zip(read_text(path).split(), read_text(theirs).split())
        # People put their own words in the places of the [unused] ones.
        differences = [
            f"{path} has {a!r} where its vocabulary has {b!r}" for a, b in pairs if a != b and b[:7] != "[unused"
        ]
        refuse_mismatches(config, differences[:1])
    return Tokenizer(path, config["do_lower_case"], config["vocab_size"])
