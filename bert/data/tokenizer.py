"""Text to ids, through the `tokenizers` library."""

import itertools
import json
import re
import unicodedata
from typing import Any, Iterator, List, Optional, Sequence, Tuple, Union

import numpy as np

from bert.data.shape import Shape
from bert.data.tokenizer_files import read_tokenizer
from bert.data.tokenizer_spec import TokenizerSpec, is_cased
from pipestages.base.filesystem.paths import PathLike
from pipestages.base.notices import report_once
from pipestages.base.optional import require
from pipestages.errors import UserError

_CHARACTERS_AT_ONCE = 1 << 18  # The library's results take about 100 bytes a token, so a corpus goes through in parts.
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can spell these; the library refuses them.
_RESERVED = re.compile(r"\[\w+\]|<\w+>")


class Tokenizer:
    """A tokenizer, which turns text into the ids of a vocabulary.

    Args:
        vocab_file: a vocab.txt, in which a token's id is its line number, from 0; a tokenizer.json; or the folder or
            name of a Hugging Face model, whose settings and added tokens are followed.
        do_lower_case: lower the case, which also removes accents unless the model says otherwise. None does as the
            model says; with a bare vocab.txt it lowers the case unless that has capitals.
        vocab_size: use only this many tokens, for a model whose word table is shorter than the file; None uses all.
    """

    def __init__(
        self,
        vocab_file: Union[PathLike, TokenizerSpec],
        do_lower_case: Optional[bool] = None,
        vocab_size: Optional[int] = None,
    ) -> None:
        whole = vocab_file if isinstance(vocab_file, TokenizerSpec) else read_tokenizer(vocab_file)
        self._spec = spec = (whole if vocab_size is None else whole.cut(vocab_size)).with_case(do_lower_case)
        self._ids, self._size = spec.ids(), spec.size()
        if self._size < whole.size():
            report_once(
                f"vocab_size is {vocab_size}, so only that many of the {whole.size()} tokens in {spec.origin} "
                "are used. Words that need the others are split further, or become [UNK]."
            )
        self._check_case(do_lower_case)
        self._splitter = _build(spec)
        self.cls_id, self.sep_id = self._ends()
        self.pad_id = self._ids.get(spec.special.get("pad_token", ""), 0)
        self.truncates_left = spec.truncates_left

    def __len__(self) -> int:
        return self._size

    def id_of(self, token: str) -> int:
        """A token's id.

        Args:
            token: an entry of the vocabulary, such as "[MASK]".
        """
        if token not in self._ids:
            raise UserError(f"{self._spec.origin} has no {token} among its first {len(self)} tokens.")
        return self._ids[token]

    def mask_id(self) -> int:
        """The id that hides a token in pre-training."""
        return self.id_of(self._spec.special.get("mask_token", "mask_token"))

    def word_ids(self) -> np.ndarray:
        """The ids of all tokens but the special and reserved ones, such as [SEP] and [unused0]."""
        special = {*self._spec.special.values(), *(token["content"] for token in self._spec.added if token["special"])}
        ids = [n for token, n in self._ids.items() if token not in special and not _RESERVED.fullmatch(token)]
        return np.array(sorted(ids), np.int32)

    def second_segment(self, shape: Shape) -> int:
        """The segment id of B in `[CLS] A [SEP] B [SEP]`. Refuses a tokenizer that lays out a pair in another way.

        Args:
            shape: has the model's `type_vocab_size`.
        """
        parts, segments = zip(*self._layout("1", "1"))
        segments = segments if self._spec.has_segments else (0,) * len(parts)
        is_usual = parts == (self.cls_id, "A", self.sep_id, "B", self.sep_id)
        if not is_usual or segments not in ((0, 0, 0, 1, 1), (0, 0, 0, 0, 0)):
            raise UserError(f"The post_processor of {self._spec.origin} does not make a pair [CLS] A [SEP] B [SEP].")
        if segments[-1]:
            shape.check_pairs()
        return segments[-1]

    def encode(self, texts: Sequence[str]) -> List[np.ndarray]:
        """Each text's ids, without [CLS] or [SEP].

        Args:
            texts: the texts to split into tokens.
        """
        return [np.array(encoding.ids, np.int32) for encoding in self._encodings(texts)]

    def encode_with_offsets(self, texts: Sequence[str]) -> List[Tuple[np.ndarray, np.ndarray]]:
        """Each text's ids, and for each token the start and end of its characters in the text.

        A token has the combining marks that follow it, even if the tokenizer drops them, and no space before it.

        Args:
            texts: the texts to split into tokens.
        """
        return [
            (np.array(encoding.ids, np.int32), _whole_characters(text, encoding.offsets))
            for text, encoding in zip(texts, self._encodings(texts))
        ]

    def check_fits(self, shape: Shape) -> None:
        """Refuse a vocabulary that is longer than the model's word table.

        Args:
            shape: has the model's `vocab_size`.
        """
        if len(self) > shape.vocab_size:
            raise UserError(
                f"{self._spec.origin} has {len(self)} tokens, but the model's vocab_size is {shape.vocab_size}. "
                "Raise it, or give the tokenizer the same vocab_size."
            )

    def _encodings(self, texts: Sequence[str]) -> Iterator[Any]:
        ends = itertools.accumulate(len(text) + 1 for text in texts)
        for _, part in itertools.groupby(zip(ends, texts), lambda entry: entry[0] // _CHARACTERS_AT_ONCE):
            mended = [_HALF_A_CHARACTER.sub("\ufffd", text) for _, text in part]
            yield from self._splitter.encode_batch(mended, add_special_tokens=False)

    def _layout(self, *texts: str) -> List[Tuple[Any, int]]:
        """The parts of an example with their segment ids. A part is a special token's id, or the text "A" or "B"."""
        example = self._splitter.encode(*texts)
        slots = zip(example.ids, example.special_tokens_mask, example.type_ids)
        layout, names = [], iter("AB")  # type: List[Tuple[Any, int]], Iterator[str]
        for (is_special, segment), run in itertools.groupby(slots, lambda slot: slot[1:]):
            layout += [(slot[0], segment) for slot in run] if is_special else [(next(names), segment)]
        return layout

    def _ends(self) -> Tuple[int, int]:
        parts = [part for part, _ in self._layout("1")]
        if len(parts) != 3 or parts[1] != "A":
            raise UserError(f"The post_processor of {self._spec.origin} does not make a text [CLS] A [SEP].")
        if max(parts[0], parts[2]) >= len(self):
            raise UserError(f"{self._spec.origin} has no [CLS] or no [SEP] among its first {len(self)} tokens.")
        return parts[0], parts[2]

    def _check_case(self, asked: Optional[bool]) -> None:
        origin, lowers, has_capitals = self._spec.origin, self._spec.lower_case, is_cased(list(self._spec.model_ids()))
        if lowers is None and asked is not None:
            report_once(f"do_lower_case has no effect: the normalizer of {origin} has no such switch.")
        elif lowers and has_capitals:
            report_once(f"{origin} has capital letters, but do_lower_case is true, so they will never be used.")
        elif lowers is False and not has_capitals:
            report_once(f"{origin} has no capital letters, but do_lower_case is false: such words become [UNK].")


def _build(spec: TokenizerSpec) -> Any:
    library = require("tokenizers", "'tokenizers<1'")
    if not hasattr(library.Encoding, "offsets"):
        raise UserError(
            f"tokenizers {library.__version__} does not say where in a text each token is. "
            "Run: pip install 'tokenizers<1'"
        )
    try:
        splitter = library.Tokenizer.from_str(json.dumps(spec.content))
        splitter.encode("1 \U0010fffd \U0001f680")  # This fails if the token for unknown words is missing.
    except Exception as error:  # The library has no class of its own for errors.
        raise UserError(f"tokenizers {library.__version__} cannot load {spec.origin}: {error}") from None
    for token in spec.added:
        if splitter.token_to_id(token["content"]) != token["id"]:
            raise UserError(
                f"{spec.origin} gives the added token {token['content']!r} the id {token['id']}, but after its "
                f"vocabulary it comes as {splitter.token_to_id(token['content'])}. The files are not of one model."
            )
    if spec.splits_special:
        if not hasattr(splitter, "encode_special_tokens"):
            raise UserError(f"{spec.origin} sets split_special_tokens, which tokenizers {library.__version__} lacks.")
        splitter.encode_special_tokens = True
    return splitter


def _whole_characters(text: str, offsets: Sequence[Tuple[int, int]]) -> np.ndarray:
    marks = {character for character in set(text) if unicodedata.category(character).startswith("M")}
    spans = []
    for (start, end), (limit, _) in zip(offsets, [*offsets[1:], (len(text), 0)]):
        while start < end - 1 and text[start].isspace():
            start += 1
        while end < limit and text[end] in marks:
            end += 1
        spans.append((start, end))
    return np.array(spans, np.int32).reshape(-1, 2)
