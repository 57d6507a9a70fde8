"""What a model that was made in a strategy's scope keeps: its stages and its options."""

from typing import Any, Dict, List, Mapping, NamedTuple, Optional, Tuple

from ipu_compat.tf2 import replicas
from ipu_compat.tf2.keras import assignments, keras
from ipu_compat.tf2.keras.calls import LayerCall, calls_of, is_subclassed, traced_calls
from pipestages.base.notices import report_once
from pipestages.compose.keras.stages import Division
from pipestages.tfcompat import nest, tf

ATTRIBUTE = "_ipu_extension"
CONFIG_KEY = "ipu_compat"
_STEPS = ("train_step", "test_step", "predict_step")


class Accumulation(NamedTuple):
    """
    Attributes:
        count: the micro-batches of a weight update, on each replica.
        mean_over: "" for a sum, "micro_batches" for their mean on each replica, or "all".
        keywords: for `pipeline()`.
    """

    count: Optional[int] = None  # type: ignore[assignment]
    mean_over: str = ""
    keywords: Mapping[str, Any] = {}

    def scale(self, replicas: int) -> float:
        return 1 / {"": 1, "micro_batches": self.count or 1, "all": (self.count or 1) * replicas}[self.mean_over]


class Layout(NamedTuple):
    """How a model runs now. Without a `division` it is not pipelined."""

    division: Optional[Division]
    accumulation: Accumulation
    replicas: int


class Extension:
    """
    Attributes:
        stages: those that were set, which go before those of `PipelineStage`.
        layout: that of the latest loop.
        expected_steps: the micro-batches that each replica is to see in it, if that is known.
    """

    def __init__(self, model: Any, ordinal: int) -> None:
        self._model, self._ordinal = model, ordinal
        self.pipelining = self.accumulation = Accumulation()
        self.stages: Optional[assignments.Stages] = None
        self.layout: Optional[Layout] = None
        self.expected_steps: Optional[int] = None
        self._calls: Tuple[Any, List[LayerCall]] = (None, [])
        self._division: Tuple[Any, Optional[Division]] = (None, None)

    @property
    def name(self) -> str:
        return self._model.name

    def has_own(self, step: str) -> bool:
        return step in vars(self._model) or getattr(type(self._model), step) is not getattr(keras.Model, step)

    def calls(self, inputs: Any = None, is_needed: bool = True) -> List[LayerCall]:
        """`inputs` are the specs of a batch, for a subclassed model that may not have seen one."""
        model = self._model
        if not is_subclassed(model):
            key = [model._is_graph_network, *map(id, model.layers)]
            self._calls = self._calls if self._calls[0] == key else (key, calls_of(model))
        elif not self._calls[1] and (is_needed or self._calls[0] is None):
            inputs = _input_specs(model) if inputs is None else inputs
            if inputs is None:
                raise RuntimeError(f"The model {model.name!r} has not been built yet. Call it, or its build(), first.")
            self._calls = (True, traced_calls(model, [inputs], {}, is_needed))
        return self._calls[1]

    def stages_of(self, calls: List[LayerCall]) -> assignments.Stages:
        return assignments.marked(calls) if self.stages is None else self.stages

    def settle(self, inputs: Any) -> Layout:
        """At the start of a loop. An unchanged model keeps its division, and with that its compiled pipelines."""
        wants_stages = self.pipelining.count is not None
        # A step of its own may not call the model on the batch's first part, or at all.
        is_unknown = is_subclassed(self._model) and any(map(self.has_own, _STEPS)) and not wants_stages
        calls = self._calls[1] if is_unknown else self.calls(inputs, wants_stages)
        key = id(calls), self.stages_of(calls)
        if self._division[0] != key:
            self._division = key, assignments.division(calls, key[1])
        division = self._division[1]
        used, unused = (self.pipelining, self.accumulation) if division else (self.accumulation, self.pipelining)
        if unused.count and not used.count:
            method = "set_gradient_accumulation_options" if division else "set_pipelining_options"
            report_once(f"{method} has no effect on a model {'with' if division else 'without'} pipeline stages.")
        mapping = used.keywords.get("device_mapping") or range(len(division.groups) if division else 1)
        self.layout = Layout(division, used, replicas.count(replicas.placed_on(self._ordinal), max(mapping)))
        return self.layout

    def config(self) -> Dict[str, Any]:
        """What is saved with the model, if it has any of it."""
        stages = self.stages_of(self.calls())
        found = {"stages": stages} if any(stage is not None for stage in nest.flatten(stages)) else {}
        for name in ("pipelining", "accumulation"):
            count, mean_over, keywords = getattr(self, name)
            kept = {key: keywords[key] for key in ("device_mapping", "pipeline_schedule") if key in keywords}
            found.update({name: [count, mean_over, kept]} if count or kept else {})
        return found

    def restore(self, config: Mapping[str, Any]) -> None:
        self.stages = config.get("stages")
        self.pipelining, self.accumulation = (
            Accumulation(*config.get(name, ())) for name in ("pipelining", "accumulation")
        )


def extension_of(model: Any) -> Optional[Extension]:
    return vars(model).get(ATTRIBUTE)


def _input_specs(model: Any) -> Any:
    if model._saved_model_inputs_spec is not None:
        return model.save_spec()[0][0]
    shape = model._build_input_shape
    return None if shape is None else _as_specs(shape, model.compute_dtype or keras.backend.floatx())


def _as_specs(shape: Any, dtype: str) -> Any:
    if isinstance(shape, dict):
        return {name: _as_specs(one, dtype) for name, one in shape.items()}
    if isinstance(shape, tf.TensorShape) or all(size is None or isinstance(size, int) for size in shape):
        return tf.TensorSpec(shape, dtype)
    return [_as_specs(one, dtype) for one in shape]
