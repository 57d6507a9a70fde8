"""Warnings that are logged once in a process."""

import logging
from typing import Set

_reported: Set[str] = set()


def report_once(text: str) -> None:
    """Log `text` as a warning, unless this process already has."""
    if text not in _reported:
        _reported.add(text)
        logging.getLogger("pipestages").warning("%s", text)
