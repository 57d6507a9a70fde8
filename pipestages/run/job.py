"""From what the user typed to a model with its checked config and its output folder."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping, Optional, Sequence

from pipestages.base.documents import normal_spelling
from pipestages.config.checked import Config
from pipestages.config.reader import find_config, read_settings
from pipestages.errors import UserError
from pipestages.run.model import Model
from pipestages.run.registry import find_model, model_name

DEFAULT_CONFIG = "digits"


@dataclass(frozen=True)
class Job:
    """A model and the folder of its run."""

    model: Model
    output: Path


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
    return Job(model, Path(output or model.config["save_path"] or default).expanduser())


def load_model(*layers: Mapping[str, Any]) -> Model:
    """The model that raw settings describe. A later layer overrides an earlier one."""
    name = model_name({normal_spelling(key): value for layer in layers for key, value in layer.items()})
    model_class = find_model(name)
    return model_class(Config.parse(model_class.keys, *layers).replace(model=name))
