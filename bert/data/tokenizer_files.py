"""The files that describe a tokenizer: a vocab.txt, a tokenizer.json, or those of a Hugging Face model.

A model's files mean what they do to `AutoTokenizer` of `transformers` 5. What cannot be followed is refused by name.
"""

import contextlib
import json
from dataclasses import replace
from typing import Any, Dict, Iterator, List, Mapping, Optional

from bert.data.tokenizer_spec import (
    BERT_NORMALIZER,
    BERT_PRE_TOKENIZER,
    BERT_TOKENS,
    BERT_WORDPIECE,
    Json,
    TokenizerSpec,
    is_cased,
    wordpiece,
)
from pipestages.base import values
from pipestages.base.filesystem.files import atomic_write, read_text
from pipestages.base.filesystem.paths import AnyPath, PathLike, as_path
from pipestages.errors import UserError
from pipestages.run.storage import hub

VOCABULARY, TOKENIZER, SETTINGS = "vocab.txt", "tokenizer.json", "tokenizer_config.json"
_MAX_VOCABULARY_BYTES = 64 << 20
# These classes take only the vocabulary from tokenizer.json, and build BERT's tokenizer from the settings.
_BERT_CLASSES = [f"{name}Tokenizer" for name in ("Bert", "ConvBert", "DistilBert", "Electra", "MobileBert")]
_BERT_CLASSES += [f"{name}Tokenizer" for name in ("DPRContextEncoder", "DPRQuestionEncoder", "SqueezeBert")]
_GENERIC_CLASSES = ["TokenizersBackend", "PreTrainedTokenizer"]  # These use tokenizer.json as it is.
_SWITCHES = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_FIXED = {"auto_map": None, "init_inputs": None, "fast_tokenizer_files": None, "padding_side": "right"}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_tokenizer(source: PathLike) -> TokenizerSpec:
    """The tokenizer in a file, a folder or a named model. A bare vocab.txt lowers the case unless it has capitals."""
    path = as_path(source)
    if not has_tokenizer(str(source)):
        raise UserError(f"There is no vocabulary at {source}: neither a {VOCABULARY} nor a {TOKENIZER}.")
    with _faults_named(source):
        if path.is_file():
            return _whole_file(path) if path.suffix.lower() == ".json" else _bare_vocabulary(path)
        if hub.find_file(str(source), SETTINGS) or hub.find_file(str(source), hub.CONFIG):
            return _of_model(str(source))
        return read_tokenizer(hub.find_file(str(source), TOKENIZER) or hub.find_file(str(source), VOCABULARY) or "")


def has_tokenizer(source: str) -> bool:
    if as_path(source).is_dir() or (hub.is_model(source) and not source.lower().endswith((".txt", ".json"))):
        return any(hub.find_file(source, name) for name in (TOKENIZER, VOCABULARY))
    return as_path(source).is_file()


def stated_lower_case(source: str) -> Any:
    """A model's do_lower_case, unchecked; None if it states none, or has a class that ignores it."""
    settings = hub.read_json(source, SETTINGS) or {}
    return None if _class_of(source, settings) in _GENERIC_CLASSES else settings.get("do_lower_case")


def write_tokenizer(spec: TokenizerSpec, folder: AnyPath, max_length: int) -> None:
    """Writes the files from which `transformers` and `read_tokenizer` make the same tokenizer."""
    ids = spec.ids()
    settings = {
        "tokenizer_class": "BertTokenizer" if spec.is_bert else "PreTrainedTokenizerFast",
        **{role: token for role, token in spec.special.items() if token in ids},
        "model_input_names": ["input_ids", *["token_type_ids"] * spec.has_segments, "attention_mask"],
        "model_max_length": max_length,
        "split_special_tokens": spec.splits_special,
        "truncation_side": "left" if spec.truncates_left else "right",
    }
    files = {TOKENIZER: json.dumps(spec.content)}
    if spec.is_bert:
        settings.update({name: spec.content["normalizer"][entry] for name, entry in _SWITCHES.items()})
        tokens = {number: token for token, number in spec.model_ids().items()}
        # A token that stood twice in a vocab.txt has only its later id.
        files[VOCABULARY] = "".join(tokens.get(n, f"[unused_{n}]") + "\n" for n in range(max(tokens) + 1))
    for name, text in {**files, SETTINGS: json.dumps(settings, indent=2)}.items():
        with atomic_write(folder / name) as file:
            file.write(text)


@contextlib.contextmanager
def _faults_named(source: PathLike) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"The tokenizer of {source} is not laid out as `tokenizers` saves it: {error!r}.") from None


def _lines(path: AnyPath) -> List[str]:
    # Not splitlines() or strip(): the Chinese vocabulary has U+2028 as a token.
    tokens = [line.strip(" \t") for line in read_text(path, _MAX_VOCABULARY_BYTES).rstrip(" \t\n").split("\n")]
    if tokens == [""]:
        raise UserError(f"{path} is empty.")
    return tokens


def _numbered(tokens: List[str]) -> Dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}


def _bare_vocabulary(path: AnyPath) -> TokenizerSpec:
    tokens = _lines(path)
    if "" in tokens:
        raise UserError(
            f"{path}, line {tokens.index('') + 1} is blank. Line numbers are token ids, so it would shift those "
            "after it. Remove the line, or put an unused token there."
        )
    return wordpiece(str(path), _numbered(tokens), BERT_TOKENS, lowercase=not is_cased(tokens))


def _whole_file(path: AnyPath) -> TokenizerSpec:
    # The file remembers how the last batch before it was saved had been cut and padded.
    spec = TokenizerSpec(str(path), hub.read_object(path), {}).with_content(truncation=None, padding=None)
    ids = spec.ids()
    spellings = [(role, one) for role, token in BERT_TOKENS.items() for one in (f"<{token[1:-1].lower()}>", token)]
    return replace(spec, special={role: token for role, token in spellings if token in ids})


def _class_of(source: str, settings: Json) -> str:
    name = str(settings.get("tokenizer_class") or (hub.read_json(source) or {}).get("tokenizer_class") or "")
    return name[: -len("Fast")] if name.endswith("Fast") else name or _BERT_CLASSES[0]


def _of_model(source: str) -> TokenizerSpec:
    settings = hub.read_json(source, SETTINGS) or {}
    hub.require_values(f"{SETTINGS} of {source}", settings, _FIXED)
    if "added_tokens_decoder" not in settings:  # Older releases kept these apart.
        settings = {**settings, **(hub.read_json(source, "special_tokens_map.json") or {})}
    name, saved = _class_of(source, settings), hub.read_json(source, TOKENIZER)
    special = {key: _text_of(token) for key, token in settings.items() if key.endswith("_token") and _text_of(token)}
    if name in _BERT_CLASSES:
        spec = _bert_tokenizer(source, settings, saved, {**BERT_TOKENS, **special})
    elif name in _GENERIC_CLASSES and saved is not None:
        spec = TokenizerSpec(source, saved, special).with_content(truncation=None, padding=None)
    else:
        raise UserError(
            f"{source} has the tokenizer_class {name}, which cannot be followed. BertTokenizer can, and so can "
            f"PreTrainedTokenizerFast with a {TOKENIZER}."
        )
    inputs = settings.get("model_input_names") or ["token_type_ids"] * (spec.is_bert and name != "DistilBertTokenizer")
    side = settings.get("truncation_side") or ((saved or {}).get("truncation") or {}).get("direction") or "right"
    return replace(
        spec.with_content(added_tokens=_added_tokens(spec, settings, saved or {})),
        has_segments="token_type_ids" in inputs,
        truncates_left=_checked(source, "truncation_side", side, values.choice("left", "right")) == "left",
        splits_special=_checked(source, "split_special_tokens", settings.get("split_special_tokens") or False),
    )


def _checked(source: str, name: str, value: Any, value_type: values.ValueType = values.boolean) -> Any:
    return values.checked(f"In {SETTINGS} of {source}, {name}", value, value_type)


def _bert_tokenizer(source: str, settings: Json, saved: Optional[Json], special: Mapping[str, str]) -> TokenizerSpec:
    stated = {
        entry: None if settings[name] is None else _checked(source, name, settings[name])
        for name, entry in _SWITCHES.items()
        if settings.get(name) is not None or (name == "strip_accents" and name in settings)
    }
    if saved is None:
        return wordpiece(source, _numbered(_lines(hub.find_file(source, VOCABULARY) or as_path(""))), special, **stated)
    _refuse_two_tokenizers(source, saved, stated)
    return wordpiece(source, saved["model"]["vocab"], special, **stated)


def _refuse_two_tokenizers(source: str, saved: Json, stated: Json) -> None:
    """The two libraries would split text differently with such files, and nothing says which one trained the model."""
    unstated = {entry: value for entry, value in BERT_NORMALIZER.items() if entry not in stated}
    if (saved.get("normalizer") or {}).get("strip_accents") == stated.get("lowercase", True):
        unstated.pop("strip_accents", None)
    for part, entries in (("model", BERT_WORDPIECE), ("pre_tokenizer", BERT_PRE_TOKENIZER), ("normalizer", unstated)):
        for entry, value in entries.items():
            found = (saved.get(part) or {"type": None}).get(entry, value)
            if found != value:
                raise UserError(
                    f"In {TOKENIZER} of {source}, the {part}'s {entry} is {json.dumps(found)}, but the BertTokenizer "
                    f"that {SETTINGS} describes has {json.dumps(value)}. Make them agree, or use the first as it is "
                    "with the tokenizer_class PreTrainedTokenizerFast."
                )


def _text_of(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token if isinstance(token, str) else ""


def _added_tokens(spec: TokenizerSpec, settings: Json, saved: Json) -> List[Json]:
    """The added and the special tokens. Each release of `transformers` has kept them in another place."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    extra = list(extra.values() if isinstance(extra, dict) else extra)
    named = [settings.get(role) or token for role, token in spec.special.items()]
    special = set(map(_text_of, named + extra))
    oldest = hub.read_json(spec.origin, "added_tokens.json") or {}
    listed = [{"content": text, "id": number} for text, number in oldest.items()] + (saved.get("added_tokens") or [])
    listed += [{**token, "id": number} for number, token in (settings.get("added_tokens_decoder") or {}).items()]
    tokens = {token["content"]: {**token, "id": int(token["id"])} for token in listed}

    ids = {**spec.model_ids(), **{text: token["id"] for text, token in tokens.items()}}
    for token in extra:
        ids.setdefault(_text_of(token), max(ids.values()) + 1)
    for token in named + extra:
        if _text_of(token) in ids:
            flags = token if isinstance(token, dict) else {}
            tokens.setdefault(_text_of(token), {**flags, "content": _text_of(token), "id": ids[_text_of(token)]})
    return [_complete(token, token["content"] in special) for token in sorted(tokens.values(), key=lambda t: t["id"])]


def _complete(token: Json, is_special: bool) -> Json:
    is_special = is_special or bool(token.get("special"))
    flags = {"normalized": not is_special, **token, "special": is_special}
    return {"id": token["id"], "content": token["content"], **{name: bool(flags.get(name)) for name in _FLAGS}}
