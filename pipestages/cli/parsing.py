"""Command-line arguments, whose mistakes are reported like any other of the user's."""

import argparse
from typing import Any, Callable, NoReturn

from pipestages.base import values
from pipestages.errors import UserError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def argument_type(value_type: values.ValueType) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return value_type(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None

    return convert
