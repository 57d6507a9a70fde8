"""Packages that only some features need."""

import importlib
from typing import Any

from pipestages.base.notices import report_once
from pipestages.errors import UserError


def require(module: str, package: str = "") -> Any:
    """Import a module from an optional package, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise UserError(f"This needs the module {module} ({error}). Run: pip install {package}") from None


def new_figure(name: str, **options: Any) -> Any:
    """A matplotlib figure for the file `name`. Without matplotlib, None: a picture is not worth a failed run."""
    try:
        return importlib.import_module("matplotlib.figure").Figure(**options)
    except ImportError:
        report_once(f"{name} is not drawn, because matplotlib is missing: pip install 'pipestages[plots]'.")
        return None
