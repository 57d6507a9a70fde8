"""`PrecisionPolicy`, and its files."""

import json
import os
import reprlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Dict, Mapping, Optional, Union

import yaml

from pipestages.base.documents import read_mapping
from pipestages.base.filesystem.files import PathLike, as_path, atomic_write
from pipestages.errors import UserError, suggest
from pipestages.precision.reading import FORMAT_VERSION, arguments_of
from pipestages.precision.settings import DTYPES, Settings

if TYPE_CHECKING:
    from pipestages.core.spec import PipelineSpec


class PrecisionPolicy(Settings):
    """Mixed precision and fused updates for a pipeline whose stages stay unedited. The default changes nothing.

    Args:
        autocast: "bfloat16" or "float16" (also "bf16", "fp16"), for the ops that the lists choose. Variables,
            accumulated gradients and all that a stage takes and returns stay float32. float16 brings dynamic loss
            scaling unless a scale is set. None converts nothing.
        low_precision_ops: the names of the TensorFlow ops that run in that type. None gives the default list, less the
            ops in `float32_ops`.
        float32_ops: the names of the ops that stay in float32. None gives the default list, less the ops in
            `low_precision_ops`.
        fused_adam: sets `fused` on `optim.AdamW`. None leaves it as the optimizer has it.
        fused_clip_norm: sets `fused` on `optim.ClipByGlobalNorm`. None leaves it as the optimizer has it.
        dynamic_shapes: micro-batches will differ in shape, so XLA is to compile only ops whose shapes are fixed.

    Example:
        >>> import pipestages as ps
        >>> policy = ps.PrecisionPolicy("fp16", float32_ops=["MatMul"])
        >>> policy.autocast, "MatMul" in policy.low_precision_ops
        ('float16', False)
        >>> policy.save("policy.yml")
        >>> ps.PrecisionPolicy.load("policy.yml") == policy
        True
    """

    @classmethod
    def parse(cls, value: Union["PrecisionPolicy", Mapping[str, Any], PathLike, None]) -> "PrecisionPolicy":
        """Make a policy from any of the forms that the config key `precision_policy` takes.

        Args:
            value: a policy, a type's name, a mapping of settings, or a file. None gives the default policy.
        """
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
        """Read a policy from a file.

        Args:
            path: a JSON or YAML file, which may be Habana's gaudi_config.json, or the folder that holds that one.
        """
        place = as_path(path)
        settings = read_mapping(place / "gaudi_config.json" if place.is_dir() else place)
        try:
            return cls(**arguments_of(settings, place.parent))
        except UserError as error:
            raise UserError(f"{path}: {error}") from None

    def save(self, path: PathLike) -> None:
        """Write the policy to a file that `load` reads.

        Args:
            path: the file. It is JSON if the name ends in .json, and otherwise YAML.
        """
        content = {"format_version": FORMAT_VERSION, **self.as_dict()}
        is_json = as_path(path).suffix.lower() == ".json"
        with atomic_write(path) as file:
            file.write(json.dumps(content, indent=2) + "\n" if is_json else yaml.safe_dump(content, sort_keys=False))

    def save_op_lists(self, low_precision_path: PathLike, float32_path: PathLike) -> None:
        """Write the two lists of ops as text, with one op a line.

        Args:
            low_precision_path: the file for the key `low_precision_ops_file` to read.
            float32_path: the file for the key `float32_ops_file` to read.
        """
        for path, ops in ((low_precision_path, self.low_precision_ops), (float32_path, self.float32_ops)):
            with atomic_write(path) as file:
                file.writelines(op + "\n" for op in ops or ())

    def as_dict(self) -> Dict[str, Any]:
        """The settings as JSON values, which `parse` reads back."""
        return {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}

    def applied_to(self, spec: "PipelineSpec", backend: str) -> "PipelineSpec":
        """Rewrite the description of a pipeline under this policy. `pipeline(precision=...)` calls this.

        Args:
            spec: the checked arguments of `pipeline()`.
            backend: the name of the back end that will build it.
        """
        from pipestages.precision.pipelines import with_policy

        return with_policy(self, spec, backend)

    def cast(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a forward pass in autocast, for a graph without a pipeline.

        Args:
            function: a function that builds the whole forward pass.
        """
        from pipestages.precision.pipelines import cast

        return cast(self, function)

    def optimizer_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Add the fused switches and float16's loss scaling to an optimizer, for a graph without a pipeline.

        Args:
            function: a function that returns an `OptimizerFunctionOutput`.
        """
        from pipestages.precision.update import adapted

        return adapted(self, function)


def config_value(value: Any) -> Optional[Dict[str, Any]]:
    """The type of a config key that holds a policy. A file is read now, so that a run records what was in it."""
    policy = PrecisionPolicy.parse(value)
    return None if policy == PrecisionPolicy() else policy.as_dict()
