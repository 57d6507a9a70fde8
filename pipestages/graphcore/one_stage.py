"""A model of one stage, in the form that the vendor's pipeline takes, which is two stages or more.

The added stage only hands the arguments on. So everything else is as in any pipeline: the outfeed's options, the
reduction, and the compiler options of the stage. A loop around the vendor's accumulation optimizer has none of those.
"""

import dataclasses
from typing import Any, Dict, List, Tuple

from pipestages.core.spec import PipelineSpec, Stage, StageFunction
from pipestages.tfcompat import nest, tf


def with_two_stages(spec: PipelineSpec) -> PipelineSpec:
    if len(spec.stages) > 1:
        return spec
    (stage,), handover = spec.stages, _Handover()
    first = Stage((handover.send,), (spec.flat_device_mapping[0],))
    second = dataclasses.replace(stage, functions=tuple(map(handover.receiving, stage.functions)))
    hints = {name: 2 * list(hint) if isinstance(hint, (list, tuple)) else hint for name, hint in spec.hints.items()}
    return dataclasses.replace(spec, stages=(first, second), hints=hints)


class _Handover:
    """Carries a first stage's arguments, which may be nested or have keywords, between stages as a flat list."""

    def __init__(self) -> None:
        self._structure: Tuple[Tuple[Any, ...], Dict[str, Any]] = ((), {})

    def send(self, *arguments: Any, **keywords: Any) -> List[tf.Tensor]:
        self._structure = (arguments, keywords)
        return nest.flatten(self._structure) or [tf.constant(0.0)]  # a stage has to return something

    def receiving(self, function: StageFunction) -> StageFunction:
        def stage(*values: tf.Tensor) -> Any:
            sent = len(nest.flatten(self._structure))
            arguments, keywords = nest.pack_sequence_as(self._structure, values[:sent])
            return function(*arguments, **keywords)

        return stage
