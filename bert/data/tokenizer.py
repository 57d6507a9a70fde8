"""WordPiece, through the `tokenizers` library."""

import re
from typing import Any, Iterator, List, Optional, Sequence, Tuple

import numpy as np

from bert.data.shape import Shape
from pipestages.base.files import PathLike, read_text
from pipestages.base.notices import report_once
from pipestages.base.optional import require
from pipestages.errors import UserError

_MAX_VOCABULARY_BYTES = 64 << 20
_TEXTS_AT_ONCE = 2048  # The library's results take about 100 bytes a token, so a corpus goes through in parts.
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can spell these; the library refuses them.
_RESERVED = re.compile(r"\[\w+\]|<\w+>")


class Tokenizer:
    """A WordPiece tokenizer, which turns text into the ids of a vocabulary. Text that spells "[SEP]" is ordinary.

    Args:
        vocab_file: one token a line; a token's id is its line number, from 0.
        do_lower_case: lower the case and remove accents, as uncased models expect.
        vocab_size: use only this many tokens, for a model whose word table is shorter than the file; None uses all.
    """

    def __init__(self, vocab_file: PathLike, do_lower_case: bool = True, vocab_size: Optional[int] = None) -> None:
        self._path = vocab_file
        self._tokens = _read_vocabulary(vocab_file)
        if vocab_size is not None and vocab_size < len(self._tokens):
            report_once(
                f"vocab_size is {vocab_size}, so only that many of the {len(self._tokens)} tokens in {vocab_file} "
                "are used. Words that need the others are split further, or become [UNK]."
            )
            del self._tokens[vocab_size:]
        self._ids = {token: number for number, token in enumerate(self._tokens)}
        self.cls_id, self.sep_id, _ = (self.id_of(token) for token in ("[CLS]", "[SEP]", "[UNK]"))
        self._check_case(do_lower_case)

        library = require("tokenizers", "'tokenizers<1'")
        if not hasattr(library.Encoding, "offsets"):
            raise UserError(
                f"tokenizers {library.__version__} does not say where in a text each token is. "
                "Run: pip install 'tokenizers<1'"
            )
        self._wordpiece = library.Tokenizer(library.models.WordPiece(self._ids, unk_token="[UNK]"))
        self._wordpiece.normalizer = library.normalizers.BertNormalizer(lowercase=do_lower_case)
        self._wordpiece.pre_tokenizer = library.pre_tokenizers.BertPreTokenizer()

    def __len__(self) -> int:
        return len(self._tokens)

    def id_of(self, token: str) -> int:
        """A token's id.

        Args:
            token: an entry of the vocabulary, such as "[MASK]".
        """
        if token not in self._ids:
            raise UserError(
                f"{self._path} has no {token} among its first {len(self)} lines. "
                "A BERT vocabulary (vocab.txt) has one token a line."
            )
        return self._ids[token]

    def word_ids(self) -> np.ndarray:
        """The ids of all tokens but the reserved ones, such as [SEP] and [unused0]."""
        return np.array([n for n, token in enumerate(self._tokens) if not _RESERVED.fullmatch(token)], np.int32)

    def encode(self, texts: Sequence[str]) -> List[np.ndarray]:
        """Each text's ids, without [CLS] or [SEP].

        Args:
            texts: the texts to split into tokens.
        """
        return [np.array(encoding.ids, np.int32) for encoding in self._encodings(texts)]

    def encode_with_offsets(self, texts: Sequence[str]) -> List[Tuple[np.ndarray, np.ndarray]]:
        """Each text's ids, and for each token the start and end of its characters in the text.

        Args:
            texts: the texts to split into tokens.
        """
        return [
            (np.array(encoding.ids, np.int32), np.array(encoding.offsets, np.int32).reshape(-1, 2))
            for encoding in self._encodings(texts)
        ]

    def check_fits(self, shape: Shape) -> None:
        """Refuse a vocabulary that is longer than the model's word table.

        Args:
            shape: has the model's `vocab_size`.
        """
        if len(self) > shape.vocab_size:
            raise UserError(
                f"{self._path} has {len(self)} tokens, but the model's vocab_size is {shape.vocab_size}. "
                "Raise it, or give the tokenizer the same vocab_size."
            )

    def _encodings(self, texts: Sequence[str]) -> Iterator[Any]:
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            part = [_HALF_A_CHARACTER.sub("\ufffd", text) for text in texts[start : start + _TEXTS_AT_ONCE]]
            yield from self._wordpiece.encode_batch(part, add_special_tokens=False)

    def _check_case(self, do_lower_case: bool) -> None:
        is_cased = any("A" <= token[:1] <= "Z" for token in self._tokens)
        if is_cased and do_lower_case:
            report_once(f"{self._path} has capital letters, but do_lower_case is true, so they will never be used.")
        if not is_cased and not do_lower_case:
            report_once(f"{self._path} has no capital letters, but do_lower_case is false: such words become [UNK].")


def _read_vocabulary(path: PathLike) -> List[str]:
    # Not splitlines() or strip(): the Chinese vocabulary has U+2028 as a token.
    lines = read_text(path, _MAX_VOCABULARY_BYTES).rstrip(" \t\n").split("\n")
    tokens = [line.strip(" \t") for line in lines]
    if tokens == [""]:
        raise UserError(f"{path} is empty.")
    if "" in tokens:
        raise UserError(
            f"{path}, line {tokens.index('') + 1} is blank. Line numbers are token ids, so it would shift those "
            "after it. Remove the line, or put an unused token there."
        )
    return tokens
