"""Which tokenizer a run uses."""

import contextlib
from typing import List

from bert.data import Tokenizer
from bert.data.tokenizer_files import has_tokenizer, read_tokenizer
from bert.data.tokenizer_spec import TokenizerSpec
from bert.weights.description import describe, refuse_mismatches
from pipestages.errors import UserError
from pipestages.run import Config
from pipestages.run.storage import hub


def with_vocabulary(config: Config) -> Config:
    """The config with what its vocabulary decides, so that the run records it. A fault waits until that is needed."""
    with contextlib.suppress(UserError):
        if config["vocab_file"] is not None and has_tokenizer(hub.pinned(config, "vocab_file")):
            config = config.replace(hub_commits=hub.commits(config, "vocab_file"))
            if config["do_lower_case"] is None:
                config = config.replace(do_lower_case=tokenizer_spec(config).lower_case)
    return config


def tokenizer_spec(config: Config) -> TokenizerSpec:
    if config["vocab_file"] is None:
        raise UserError("Text needs a vocabulary. Set vocab_file, or an init_checkpoint that comes with one.")
    source = hub.pinned(config, "vocab_file")
    if not has_tokenizer(source):
        raise UserError(f"vocab_file is {config['vocab_file']}, and there is no vocabulary there.")
    return read_tokenizer(source).with_case(config["do_lower_case"])


def load_tokenizer(config: Config) -> Tokenizer:
    """Refuses a tokenizer that gives text other ids than `init_checkpoint` was trained with."""
    spec, described = tokenizer_spec(config), describe(config)
    if "vocab_file" in config.given and described.get("vocab_file"):
        refuse_mismatches(config, _differences(spec, hub.pinned(described, "vocab_file"))[:1])
    if spec.size() > config["vocab_size"] and "vocab_size" not in {*config.given, *described}:
        raise UserError(
            f"{spec.origin} has {spec.size()} tokens, and vocab_size is only its default, {config['vocab_size']}. "
            f"Set it to {spec.size()}, or to fewer to use only the first tokens."
        )
    return Tokenizer(spec, config["do_lower_case"], config["vocab_size"])


def _differences(ours: TokenizerSpec, source: str) -> List[str]:
    if not has_tokenizer(source):  # A run's vocabulary may have moved, which is why another is given.
        return []
    try:
        theirs = read_tokenizer(source).with_case(ours.lower_case)
    except UserError as error:
        return [str(error).rstrip(".")]
    words, rules = {number: token for token, number in theirs.ids().items()}, theirs.rules()
    # People put their own words in the places of the [unused] ones.
    return [
        f"{ours.origin} has {token!r} where its vocabulary has {words[number]!r}"
        for token, number in ours.ids().items()
        if words.get(number, token) != token and not words[number].startswith("[unused")
    ] + [
        f"the {name} of {ours.origin} is {value}, and that of its tokenizer is {rules.get(name)}"
        for name, value in ours.rules().items()
        if rules.get(name) != value
    ]
