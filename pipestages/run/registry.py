"""Finds the model that a config means, through an entry point or an import path."""

import importlib
import inspect
import os
import re
import sys
from typing import Any, Dict, Mapping, Type

from pipestages.base.documents import normal_spelling
from pipestages.errors import UserError, suggest
from pipestages.run.model import Model

if sys.version_info >= (3, 10):
    from importlib.metadata import entry_points
else:
    from importlib_metadata import entry_points

ENTRY_POINT_GROUP = "pipestages.models"
_IMPORT_PATH = re.compile(r"\w+(\.\w+)*:\w+")
_OWN_MODEL = "For your own, write `model: my_package.module:name`."


def installed_models() -> Dict[str, str]:
    """The import path of each model that an installed package offers."""
    return {entry.name.lower(): entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}


def model_name(settings: Mapping[str, Any]) -> str:
    """The value of the `model` key; without one, the installed model that recognises the settings."""
    settings = {normal_spelling(key): value for key, value in settings.items()}
    name = str(settings.get("model") or "").strip()
    if name:
        return name if ":" in name else name.lower()
    installed = sorted(installed_models())
    claims = [name for name in installed if find_model(name).recognises(settings)]
    if len(claims) != 1:
        raise UserError(f"The config has no `model` key. Set it to one of {', '.join(installed)}. {_OWN_MODEL}")
    return claims[0]


def find_model(name: str) -> Type[Model]:
    """The class that `name`, an installed model or `module:attribute`, stands for."""
    installed = installed_models()
    import_path = installed.get(name, name)
    if not _IMPORT_PATH.fullmatch(import_path):
        known = ", ".join(sorted(installed))
        raise UserError(
            f"The model {name!r} is not supported. There are: {known}. {_OWN_MODEL}{suggest(name, installed)}"
        )
    module_name, attribute = import_path.split(":")
    module = _import(module_name)
    if not hasattr(module, attribute):
        raise UserError(f"model is {name}, but {module_name} has no {attribute!r}.{suggest(attribute, dir(module))}")
    found = getattr(module, attribute)
    if not (inspect.isclass(found) and issubclass(found, Model)):
        raise UserError(f"model is {name}, which is not a subclass of pipestages.run.Model.")
    if inspect.isabstract(found):
        raise UserError(f"model is {name}, which must still define {', '.join(sorted(found.__abstractmethods__))}.")
    return found


def _import(module_name: str) -> Any:
    # `python -m pipestages` searches the working folder and the console script does not; the two should agree.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UserError(f"Cannot import the model's module {module_name}: {error}.") from None
