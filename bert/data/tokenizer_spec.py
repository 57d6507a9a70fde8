"""A tokenizer as plain data, in the form of tokenizer.json. Needs no library."""

from dataclasses import dataclass, replace
from typing import Any, Dict, List, Mapping, Optional, Sequence

from pipestages.errors import UserError

Json = Dict[str, Any]

BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
BERT_NORMALIZER = {
    "type": "BertNormalizer",
    "clean_text": True,
    "handle_chinese_chars": True,
    "strip_accents": None,  # As lowercase is.
    "lowercase": True,
}
BERT_PRE_TOKENIZER = {"type": "BertPreTokenizer"}
BERT_WORDPIECE = {"type": "WordPiece", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
_CASED_SHARE = 0.01  # Uncased vocabularies may have a few tokens with capitals, which people have put there.


@dataclass(frozen=True, eq=False)
class TokenizerSpec:
    """All that decides a text's ids.

    Attributes:
        origin: the file or model, for messages.
        content: as in tokenizer.json.
        special: the token of each role, such as "mask_token".
        is_bert: `content` is what `wordpiece` makes.
        has_segments: the second text of a pair has the segment id 1, and not 0.
        truncates_left: a text that is too long loses its beginning, and not its end.
        splits_special: text that spells a special token is ordinary text.
    """

    origin: str
    content: Json
    special: Mapping[str, str]
    is_bert: bool = False
    has_segments: bool = True
    truncates_left: bool = False
    splits_special: bool = False

    @property
    def added(self) -> List[Json]:
        """The tokens that are found in a text before it is split."""
        return self.content.get("added_tokens") or []

    @property
    def lower_case(self) -> Optional[bool]:
        """None where there is no such switch."""
        normalizer = self.content.get("normalizer") or {}
        return normalizer["lowercase"] if normalizer.get("type") == BERT_NORMALIZER["type"] else None

    def with_case(self, lower_case: Optional[bool]) -> "TokenizerSpec":
        if lower_case is None or self.lower_case is None:
            return self
        return self.with_content(normalizer={**self.content["normalizer"], "lowercase": lower_case})

    def with_content(self, **parts: Any) -> "TokenizerSpec":
        return replace(self, content={**self.content, **parts})

    def model_ids(self) -> Dict[str, int]:
        """The id of each token, but for the added ones."""
        vocabulary = self.content["model"]["vocab"]
        return vocabulary if isinstance(vocabulary, dict) else {entry[0]: n for n, entry in enumerate(vocabulary)}

    def ids(self) -> Dict[str, int]:
        return {**self.model_ids(), **{token["content"]: token["id"] for token in self.added}}

    def size(self) -> int:
        """The rows that a word table needs."""
        return max(self.ids().values()) + 1

    def cut(self, size: int) -> "TokenizerSpec":
        """Without the ids from `size` on. Only WordPiece can do without some of its tokens."""
        model = self.content["model"]
        if model.get("type") == BERT_WORDPIECE["type"]:
            model = {**model, "vocab": {token: n for token, n in model["vocab"].items() if n < size}}
        return self.with_content(model=model, added_tokens=[token for token in self.added if token["id"] < size])

    def rules(self) -> Json:
        """What decides the ids beside the vocabulary, by name, in a form in which equal means alike."""
        normalizer = dict(self.content.get("normalizer") or {})
        if self.lower_case is not None and normalizer.get("strip_accents") is None:
            normalizer["strip_accents"] = self.lower_case
        return {
            **{f"normalizer's {name}": value for name, value in normalizer.items()},
            "pre_tokenizer": self.content.get("pre_tokenizer"),
            "added tokens": [token["content"] for token in self.added if token["content"] not in self.special.values()],
            "use of token_type_ids": self.has_segments,
            "truncation_side": "left" if self.truncates_left else "right",
        }


def wordpiece(origin: str, ids: Mapping[str, int], special: Mapping[str, str], **normalizer: Any) -> TokenizerSpec:
    """BERT's own tokenizer over a vocabulary. `normalizer` changes entries of `BERT_NORMALIZER`."""
    cls, sep, unknown = (special[role] for role in ("cls_token", "sep_token", "unk_token"))
    for token in (cls, sep, unknown):
        if token not in ids:
            raise UserError(f"{origin} has no {token}. A BERT vocabulary (vocab.txt) has one token a line.")
    content = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {**BERT_NORMALIZER, **normalizer},
        "pre_tokenizer": BERT_PRE_TOKENIZER,
        "post_processor": {"type": "BertProcessing", "sep": [sep, ids[sep]], "cls": [cls, ids[cls]]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {**BERT_WORDPIECE, "unk_token": unknown, "vocab": dict(ids)},
    }
    return TokenizerSpec(origin, content, special, is_bert=True)


def is_cased(tokens: Sequence[str]) -> bool:
    return sum(token[:1].isupper() for token in tokens) > _CASED_SHARE * len(tokens)
