"""Text that is too large to hold, a line at a time."""

import io
from typing import Iterator

from pipestages.base.filesystem.files import encoding_of, open_bytes
from pipestages.base.filesystem.paths import PathLike
from pipestages.errors import UserError

MAX_LINE = 10_000_000


def read_lines(path: PathLike) -> Iterator[str]:
    """The lines of a file of any size, decoded as `read_text` does."""
    with open_bytes(path) as file:
        encoding = encoding_of(file.read(2))
        file.seek(0)
        # Text is decoded ahead of the lines, so a bad byte is marked, to be refused on its own line.
        text = io.TextIOWrapper(file, encoding, "strict" if encoding == "utf-16" else "surrogateescape")
        number = 0
        try:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise UserError(f"{path}, line {number} is longer than the limit of {MAX_LINE:,} characters.")
                line.encode()
                yield line
        except UnicodeError:
            raise UserError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.") from None
