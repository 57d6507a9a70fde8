"""The error for a user's mistake, and spelling suggestions for its message."""

import difflib
from typing import Iterable


class UserError(ValueError):
    """A mistake in a config, a file or an argument. It is a `ValueError`, and takes the message.

    The command line prints the message without a traceback, and exits with status 2.
    """


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the choice nearest to `word`, or "" if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(word).lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
