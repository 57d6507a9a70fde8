"""The prediction stages as an ordinary SavedModel: no pipeline, no queues, any batch size."""

import inspect
import os
import shutil
import tempfile
import time
from typing import Any, Dict, Mapping, Optional

from estimators.loop import checkpoint_keys
from estimators.modes import predictions
from estimators.spec import IPUPipelineEstimatorSpec
from pipestages.core.plain import as_list, call_stages
from pipestages.errors import UserError
from pipestages.run.storage.saving import write_saved_model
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
    base: str, checkpoint: str, inputs: Any, outputs: Any, assets_extra: Optional[Mapping[str, str]], as_text: bool
) -> bytes:
    """Save the default graph in a new folder of `base`, named by the time. The folder appears whole or not at all."""
    os.makedirs(base, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="temp-", dir=base) as scratch, tf.Session() as session:
        folder = os.path.join(scratch, "model")
        tf.train.Saver(checkpoint_keys()).restore(session, checkpoint)
        write_saved_model(session, folder, inputs, outputs, as_text)
        for name, source in (assets_extra or {}).items():
            target = os.path.join(folder, "assets.extra", name)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            shutil.copyfile(source, target)
        version = max([int(time.time())] + [int(name) + 1 for name in os.listdir(base) if name.isdigit()])
        os.rename(folder, os.path.join(base, str(version)))
    return os.fsencode(os.path.join(base, str(version)))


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
