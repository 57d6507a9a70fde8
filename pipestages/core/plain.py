"""Stages called one after another, without a pipeline, as exports, cost estimates and `verify` do.

The engine's tracer passes arguments by code of its own, so that `verify` can find a fault in it.
"""

from typing import Any, Dict, List, Mapping, Sequence, Tuple

from pipestages.tfcompat import tf


def as_list(values: Any) -> List[Any]:
    """What a function returned, as the arguments of the next: none, one or several."""
    return [] if values is None else list(values) if isinstance(values, (list, tuple)) else [values]


def element_arguments(element: Any) -> Tuple[List[Any], Dict[str, Any]]:
    """A dataset's element as the first stage gets it: a tuple by position, and a dict by keyword."""
    if isinstance(element, tuple) and len(element) == 1 and isinstance(element[0], Mapping):
        element = element[0]
    return ([], dict(element)) if isinstance(element, Mapping) else (as_list(element), {})


def call_stages(stages: Sequence[Any], inputs: Any, element: Any) -> Any:
    """What the last stage returns for one micro-batch, `element`. `stages` and `inputs` are as for `pipeline()`."""
    arguments, keywords = element_arguments(element)
    arguments = [*map(tf.convert_to_tensor, as_list(inputs)), *arguments]
    for stage in stages:
        if isinstance(stage, list):
            outputs = [output for branch in stage for output in as_list(branch(*arguments, **keywords))]
        else:
            outputs = stage(*arguments, **keywords)
        arguments, keywords = as_list(outputs), {}
    return outputs
