"""The prediction stages as an ordinary SavedModel: no pipeline, no queues, any batch size."""

import inspect
import os
import time
import uuid
from typing import Any, Dict, Mapping

from estimators.modes import predictions
from estimators.spec import IPUPipelineEstimatorSpec
from pipestages.base.filesystem.files import move_folder
from pipestages.base.filesystem.paths import AnyPath, PathLike, as_path, copy_file, remove_folder
from pipestages.core.plain import as_list, call_stages
from pipestages.errors import UserError
from pipestages.run.storage.saving import SAVED_MODEL_FILE, write_saved_model
from pipestages.tfcompat import nest, tf


def plain_predictions(spec: IPUPipelineEstimatorSpec, features: Any) -> Any:
    """What the stages, called one after another, predict for `features`."""
    inputs = as_list(spec.pipeline_op_kwargs.get("inputs"))
    first = spec.computational_stages[0]
    element = _element(inspect.signature(first[0] if isinstance(first, list) else first), inputs, features)
    try:
        outputs = call_stages(spec.computational_stages, inputs, element)
    except (AttributeError, TypeError, ValueError) as error:
        if "None" not in str(error) or all(value is not None for value in nest.flatten(element)):
            raise
        raise UserError(
            f"The stages failed in the export: {error} Serving has no labels, so the first stage got None for each "
            "parameter that the receiver does not fill. In the mode PREDICT, leave those unused."
        ) from error
    return predictions(outputs if isinstance(outputs, (Mapping, list, tuple)) else [outputs], keys=None)


def write_version(
    session: tf.Session, base: AnyPath, inputs: Any, outputs: Any, assets: Mapping[str, PathLike], as_text: bool
) -> bytes:
    """Save the default graph in a new folder of `base`, named by the time. It is a SavedModel only once it is whole."""
    scratch = base / f"temp-{uuid.uuid4().hex}"
    try:
        write_saved_model(session, str(scratch), inputs, outputs, as_text)
        for name, source in assets.items():
            copy_file(as_path(source), scratch / "assets.extra" / name)
        version = max([int(time.time())] + [int(path.name) + 1 for path in base.iterdir() if path.name.isdigit()])
        move_folder(scratch, base / str(version), last=SAVED_MODEL_FILE)
    finally:
        remove_folder(scratch)
    return os.fsencode(str(base / str(version)))


def _element(signature: inspect.Signature, inputs: Any, features: Any) -> Any:
    """`features` as a dataset element for the first stage, with None for the labels that serving lacks."""
    if isinstance(features, Mapping) and list(features) == ["feature"] and "feature" not in signature.parameters:
        features = features["feature"]  # how tf.estimator's ServingInputReceiver wraps a lone tensor
    if isinstance(features, Mapping):
        try:
            return {**features, **_unfilled(signature, *inputs, **features)}
        except TypeError:  # the stage takes the dict whole
            pass
    return (features, *_unfilled(signature, *inputs, features).values())


def _unfilled(signature: inspect.Signature, *arguments: Any, **keywords: Any) -> Dict[str, None]:
    given = signature.bind_partial(*arguments, **keywords).arguments
    return {
        name: None
        for name, parameter in signature.parameters.items()
        if name not in given
        and parameter.default is parameter.empty
        and parameter.kind == parameter.POSITIONAL_OR_KEYWORD
    }
