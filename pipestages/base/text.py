"""Text for people to read: tables, and long lists cut short."""

from typing import Any, Sequence


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Left-aligned columns under a header."""
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip() for line in lines)


def shorten(names: Sequence[str], limit: int = 8) -> str:
    """The names, with the middle of a long list left out."""
    if len(names) <= limit:
        return ", ".join(names)
    return ", ".join([*names[: limit - 2], f"... ({len(names) - limit + 1} more)", names[-1]])


def one_line(text: str) -> str:
    """A file's text without line breaks, and without the control characters that would steer a terminal."""
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())
