"""From what the user typed to a `Job`: reads the config, and finds its model by an entry point or an import path."""

import importlib
import inspect
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Dict, Mapping, Optional, Sequence, Type

from pipestages.base.documents import normal_spelling
from pipestages.base.filesystem.paths import AnyPath, as_path
from pipestages.config.checked import Config
from pipestages.config.reader import find_config, read_settings
from pipestages.errors import UserError, suggest
from pipestages.run.model import Model

if sys.version_info >= (3, 10):
    from importlib.metadata import entry_points
else:
    from importlib_metadata import entry_points

ENTRY_POINT_GROUP = "pipestages.models"
_IMPORT_PATH = re.compile(r"\w+(\.\w+)*:\w+")
_OWN_MODEL = "For your own, write `model: my_package.module:name`."
DEFAULT_CONFIG = "digits"


@dataclass(frozen=True)
class Job:
    """A model and the folder of its run, which is what `train` takes.

    Args:
        model: the model, with its config.
        output: the folder for checkpoints, history and results. It is made if it does not exist. An address such as
            `gs://bucket/run` is given as text.
    """

    model: Model
    output: AnyPath

    def __post_init__(self) -> None:
        object.__setattr__(self, "output", as_path(self.output))


def load_job(
    source: str = DEFAULT_CONFIG,
    entry: Optional[str] = None,
    overrides: Sequence[Mapping[str, Any]] = (),
    output: Optional[str] = None,
) -> Job:
    """Reads the config file or bundled config `source`. The arguments after it are --name, --set and --output."""
    path = find_config(source)
    settings = read_settings(path, entry)
    try:
        model = load_model(settings, *overrides)
    except UserError as error:
        raise UserError(f"{source}{', entry ' + entry if entry else ''}: {error}") from None
    # An entry's name is the file's text, and must not lead out of runs/.
    default = Path("runs", re.sub(r"^\.|[^\w.-]", "_", entry or path.stem))
    return Job(model, as_path(os.path.expanduser(output or model.config["save_path"] or default)))


def load_model(*layers: Mapping[str, Any]) -> Model:
    """The model that raw settings describe. A later layer overrides an earlier one."""
    name = model_name({normal_spelling(key): value for layer in layers for key, value in layer.items()})
    model_class = find_model(name)
    return model_class(Config.parse(model_class.keys, *layers).replace(model=name))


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


def _import(module_name: str) -> ModuleType:
    # `python -m pipestages` searches the working folder and the console script does not; the two should agree.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UserError(f"Cannot import the model's module {module_name}: {error}.") from None
