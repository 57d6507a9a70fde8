"""Enums that users may also name with a string."""

import enum
from typing import Type, TypeVar

from pipestages.errors import UserError, suggest

_Member = TypeVar("_Member", bound="Choice")


class Choice(enum.Enum):
    """An enum that is parsed by name, and has the same `str()` on every Python."""

    @classmethod
    def parse(cls: Type[_Member], value: object) -> _Member:
        """The member that a value names. Any other value raises `UserError`, which lists the choices.

        Args:
            value: a member, its name in any letter case, or a like-named member of another enum.
        """
        members = cls.__members__
        wanted = str(getattr(value, "name", value)).strip().lower()
        for name, member in members.items():
            if name.lower() == wanted:
                return member
        raise UserError(f"{cls._refusal(value)} The choices are {', '.join(members)}.{suggest(wanted, members)}")

    @classmethod
    def _refusal(cls, value: object) -> str:
        return f"{value!r} is not in the {cls.__name__} enumeration."

    def __str__(self) -> str:
        # Programs take the text after the last dot; from Python 3.11 an integer enum may print as a bare number.
        return f"{type(self).__name__}.{self.name}"

    def __format__(self, specification: str) -> str:
        return format(str(self), specification)
