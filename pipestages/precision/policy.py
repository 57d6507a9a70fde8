"""The policy itself, and its files."""

import json
import os
import reprlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Dict, Mapping, Optional

import yaml

from pipestages.base.files import PathLike, atomic_write
from pipestages.errors import UserError, suggest
from pipestages.precision.reading import FORMAT_VERSION, arguments_of, read_settings
from pipestages.precision.settings import DTYPES, Settings

if TYPE_CHECKING:
    from pipestages.core.spec import PipelineSpec


class PrecisionPolicy(Settings):
    """How a pipeline computes, apart from what it computes. The default policy changes nothing.

    Attributes:
        autocast: "bfloat16" or "float16", for the ops that the lists choose. Variables, accumulated gradients and all
            that a stage takes and returns stay float32. float16 brings dynamic loss scaling unless a scale is set.
        low_precision_ops, float32_ops: names of TensorFlow ops. None gives the default list, less the other one's ops.
        fused_adam, fused_clip_norm: set `fused` on `optim.AdamW` and `optim.ClipByGlobalNorm`. None leaves it alone.
        dynamic_shapes: micro-batches will differ in shape, so XLA is to compile only ops whose shapes are fixed.
    """

    @classmethod
    def parse(cls, value: Any) -> "PrecisionPolicy":
        """The policy that `value` is or describes: None, a type's name, a mapping of settings, or a file."""
        if value is None or isinstance(value, cls):
            return value or cls()
        if isinstance(value, Mapping):
            return cls(**arguments_of(value, Path()))
        if not isinstance(value, (str, os.PathLike)) or "\0" in str(value):
            raise UserError(f"A precision policy is a type's name, a mapping or a file, not {reprlib.repr(value)}.")
        if str(value).strip().lower() in DTYPES:
            return cls(str(value))
        path = os.path.expanduser(os.path.expandvars(str(value).strip()))
        if not os.path.exists(path):
            raise UserError(f"{value} is not bfloat16, float16, float32 or a policy's file.{suggest(value, DTYPES)}")
        return cls.load(path)

    @classmethod
    def load(cls, path: PathLike) -> "PrecisionPolicy":
        """Reads a JSON or YAML file, which may be Habana's gaudi_config.json."""
        settings = read_settings(Path(path))
        try:
            return cls(**arguments_of(settings, Path(path).parent))
        except UserError as error:
            raise UserError(f"{path}: {error}") from None

    def save(self, path: PathLike) -> None:
        """Writes JSON if the name ends in .json, and otherwise YAML."""
        content = {"format_version": FORMAT_VERSION, **self.as_dict()}
        is_json = Path(path).suffix.lower() == ".json"
        with atomic_write(path) as file:
            file.write(json.dumps(content, indent=2) + "\n" if is_json else yaml.safe_dump(content, sort_keys=False))

    def save_op_lists(self, low_precision_path: PathLike, float32_path: PathLike) -> None:
        """Writes one op a line, for the keys `low_precision_ops_file` and `float32_ops_file` to read."""
        for path, ops in ((low_precision_path, self.low_precision_ops), (float32_path, self.float32_ops)):
            with atomic_write(path) as file:
                file.writelines(op + "\n" for op in ops or ())

    def as_dict(self) -> Dict[str, Any]:
        """The settings as JSON values, which `parse` reads back."""
        return {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}

    def applied_to(self, spec: "PipelineSpec", backend: str) -> "PipelineSpec":
        """The description of a pipeline under this policy. `pipeline(precision=...)` calls this."""
        from pipestages.precision.pipelines import with_policy

        return with_policy(self, spec, backend)

    def cast(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, a whole forward pass, with autocast. For graphs without a pipeline."""
        from pipestages.precision.pipelines import cast

        return cast(self, function)

    def optimizer_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` with the fused switches and float16's loss scaling. For graphs without a pipeline."""
        from pipestages.precision.update import adapted

        return adapted(self, function)


def config_value(value: Any) -> Optional[Dict[str, Any]]:
    """The type of a config key that holds a policy. A file is read now, so that a run records what was in it."""
    policy = PrecisionPolicy.parse(value)
    return None if policy == PrecisionPolicy() else policy.as_dict()
