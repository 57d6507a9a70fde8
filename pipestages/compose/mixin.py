"""Split points and swapped layers for a model that is one call over nested layers."""

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any, Callable, ContextManager, Dict, Iterable, Iterator, Mapping, Optional, Sequence, Tuple, TypeVar

from pipestages.base.layers_per_device import MOST_DEVICES, layer_devices
from pipestages.base.notices import report_once
from pipestages.base.values import checked, integer
from pipestages.compose.assignment import Assignment
from pipestages.compose.layers import Names, as_names
from pipestages.compose.network import Network, Outputs
from pipestages.compose.paths import Path, find, find_layer, replaced
from pipestages.compose.split_points import START, Call, CallNetwork, SplitPoint
from pipestages.errors import UserError

_Self = TypeVar("_Self", bound="PipelineMixin")
_Variant = TypeVar("_Variant", bound=type)

_variants: Dict[type, type] = {}


@dataclass
class _Cuts:
    plain: Any = None
    devices: Dict[SplitPoint, int] = field(default_factory=dict)
    swaps: Dict[Path, Callable[..., Any]] = field(default_factory=dict)
    applied: bool = False
    swapped_in: bool = False


class PipelineMixin:
    """A base class that cuts a model by the paths of its layers. List it before the model's class.

    Nothing here edits the model: split points and swapped layers are in place only while it is being called.
    """

    __slots__ = ("_pipeline_cuts",)  # outside __dict__, which is the plain model's

    def set_start_point(self: _Self, path: str, ipu_id: int) -> _Self:
        """Start a stage at the first call of a layer. The model begins on device 0.

        Args:
            path: the layer, through attributes, lists and dicts, such as `encoder.blocks[2]`.
            ipu_id: the device that the model runs on from there.
        """
        return self.set_start_point_list([(path, ipu_id)])

    def set_start_point_list(self: _Self, points: Iterable[Tuple[str, int]]) -> _Self:
        """Set several start points.

        Args:
            points: pairs of a path and an ipu_id, in the order in which the model calls the layers.
        """
        devices: Dict[SplitPoint, int] = {}
        for entry in points.items() if isinstance(points, Mapping) else points:
            if not isinstance(entry, (list, tuple)) or len(entry) != 2:
                raise UserError(f"A start point is a pair of a path and an ipu_id, not {entry!r}.")
            with _swapped_in(self, _cuts(self).swaps):
                point = SplitPoint(find_layer(self, entry[0]))
            if point in devices:
                raise UserError(f"The start point {point.name!r} is listed twice.")
            devices[point] = checked(f"The ipu_id of {point.name!r}", entry[1], integer(0, MOST_DEVICES))
        _cuts(self).devices.update(devices)
        return self

    def set_layers_per_ipu(
        self: _Self, blocks: Names, layers_per_ipu: Sequence[int], ipus_per_replica: Optional[int] = None
    ) -> _Self:
        """Divide the model's repeated blocks among devices, in place of all start points, and print the table.

        What runs before the blocks goes to the first device, and what runs after them to the last.

        Args:
            blocks: the path of a list of layers, or several such paths.
            layers_per_ipu: how many blocks each device gets. Those with -1 divide the rest evenly, and `[-1]` alone
                stands for all devices.
            ipus_per_replica: the number of devices; None takes the length of `layers_per_ipu`.
        """
        with _swapped_in(self, _cuts(self).swaps):
            paths = [path for text in as_names(blocks) for path in _members(self, text)]
        if not paths or len(set(paths)) < len(paths):
            raise UserError(f"blocks must name lists of layers, each once, and not all empty: {blocks!r}.")
        points = [*map(SplitPoint, paths), SplitPoint(paths[-1], after=True)]
        _cuts(self).devices = dict(zip(points, layer_devices(layers_per_ipu, len(paths), ipus_per_replica)[1:]))
        print(_assignment(_cuts(self)))
        return self

    def swap_layer(self: _Self, path: str, layer: Callable[..., Any]) -> _Self:
        """Replace a layer while the model is parallelized.

        Args:
            path: the layer, through attributes, lists and dicts, such as `encoder.blocks[2]`.
            layer: what the model calls instead. It must use the weights of the layer that it replaces.
        """
        if not callable(layer):
            raise UserError(f"{path!r} can only be swapped for something to call, not {type(layer).__name__}.")
        with _swapped_in(self, _cuts(self).swaps):
            found = find_layer(self, path)
        _cuts(self).swaps[found] = layer
        return self

    def parallelize(self: _Self) -> _Self:
        """Put the start points and swaps in force. A variant extends this method to set its own."""
        _cuts(self).applied = True
        return self

    def deparallelize(self) -> Any:
        """Lift the cuts and the swaps, and return the plain model, which has the same weights."""
        cuts = _cuts(self)
        cuts.applied = False
        if cuts.plain is not None:
            return cuts.plain
        plain_class = next((model for model, variant in _variants.items() if variant is type(self)), None)
        return self if plain_class is None else _view(self, plain_class)

    def pipeline_assignment(self) -> Assignment:
        """The `Assignment` that the start points make. Neighbouring start points on one device form one stage."""
        cuts = _applied_cuts(self)
        if not cuts.devices:
            report_once(f"{type(self).__name__} has no start points, so all of it is one stage.")
        return _assignment(cuts)

    def pipeline_network(
        self,
        outputs: Outputs,
        head: Optional[Callable[..., Any]] = None,
        inputs: Names = (),
        fields: Names = (),
        *,
        reads: Names = "x",
        writes: Optional[Names] = "x",
        **keywords: Any,
    ) -> Network:
        """The model's call as a `Network`, with a layer from each start point to the next.

        Args:
            outputs: the names of what the last stage returns, as for `Network`.
            head: a function that follows the call on the last stage, usually for the loss; None adds nothing.
            inputs: names for the pipeline's `inputs`.
            fields: names for the members of a dataset element that is no dict.
            reads: the names of the values that the call gets, by position.
            writes: the name of the call's result, or of each member of it; None means that it returns a dict.
            keywords: further arguments of the call, such as `training=True`.
        """
        cuts = _applied_cuts(self)
        prepared = functools.partial(_swapped_in, self, dict(cuts.swaps))
        call = Call(self, prepared, functools.partial(self, **keywords), list(cuts.devices), reads, writes)
        return CallNetwork(call, outputs, head, inputs, fields)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Call the model as usual, with its swapped layers in place once it is parallelized.

        Args:
            *arguments: for the model's own call.
            **keywords: likewise.
        """
        with _as_parallelized(self):
            return super().__call__(*arguments, **keywords)  # type: ignore[misc]

    def __init_subclass__(cls, **keywords: Any) -> None:
        """A class's own call hides the one above, so it needs the swaps too."""
        super().__init_subclass__(**keywords)
        if "__call__" in vars(cls):
            cls.__call__ = _with_swaps(cls.__call__)  # type: ignore[method-assign]


def register(model_class: type) -> Callable[[_Variant], _Variant]:
    """A class decorator that names the pipelined variant of a model, which `pipelined` then gives.

    Args:
        model_class: the plain model's class. The decorated class must have the bases `(PipelineMixin,
            model_class)`.
    """
    if not isinstance(model_class, type) or issubclass(model_class, PipelineMixin):
        raise UserError(f"register takes the plain model's class, as in @register(MyModel), not {model_class!r}.")

    def decorate(variant: _Variant) -> _Variant:
        bases = [base for base in getattr(variant, "__mro__", ()) if base in (PipelineMixin, model_class)]
        if bases != [PipelineMixin, model_class]:  # in the other order, the model's call would miss the swaps
            raise UserError(f"The variant must be a class with the bases (PipelineMixin, {model_class.__name__}).")
        known = _variants.get(model_class, variant)
        if known.__qualname__ != variant.__qualname__:  # a notebook may define the same class again
            raise UserError(f"{model_class.__name__} already has the pipelined variant {known.__name__}.")
        _variants[model_class] = variant
        return variant

    return decorate


def pipelined(model: Any) -> Any:
    """A view of a model that has the methods of `PipelineMixin`, and all the model's attributes and weights.

    Args:
        model: an object that holds its layers and can be called. If its class has a registered variant, the view is
            of that class.

    Example:
        >>> import tensorflow.compat.v1 as tf
        >>> from pipestages import compose
        >>> class Tower:
        ...     def __init__(self):
        ...         self.first, self.second = (lambda x: x + 1), (lambda x: 2 * x)
        ...     def __call__(self, x):
        ...         return x + self.second(self.first(x))
        >>> model = compose.pipelined(Tower()).set_start_point("second", ipu_id=1).parallelize()
        >>> model.pipeline_assignment().stages
        (('(start)',), ('second',))
        >>> network = model.pipeline_network("loss", lambda x: {"loss": tf.reduce_mean(x)}, fields="x")
    """
    if isinstance(model, PipelineMixin):
        return model
    if not callable(model) or isinstance(model, (type, type(pipelined))) or not hasattr(model, "__dict__"):
        raise UserError(f"pipelined takes a model: an object that holds its layers and can be called, not {model!r}.")
    own = type(model)
    variant = next((_variants[base] for base in own.__mro__ if base in _variants), PipelineMixin)
    if not issubclass(variant, own):
        variant = type(f"Pipelined{own.__name__}", (variant, own), {})
    view = _view(model, variant)
    _cuts(view).plain = model
    return view


def _view(model: Any, kind: type) -> Any:
    """A copy would not do: weights that a model makes at its first call would reach only one of the two."""
    view: Any = object.__new__(kind)
    object.__setattr__(view, "__dict__", vars(model))
    return view


def _cuts(model: Any) -> _Cuts:
    if not hasattr(model, "_pipeline_cuts"):
        object.__setattr__(model, "_pipeline_cuts", _Cuts())
    return model._pipeline_cuts


def _applied_cuts(model: PipelineMixin) -> _Cuts:
    if not _cuts(model).applied:
        raise UserError(
            f"{type(model).__name__} is not parallelized. Call parallelize() first; "
            "a variant's own must call super().parallelize()."
        )
    return _cuts(model)


def _assignment(cuts: _Cuts) -> Assignment:
    return Assignment.by_device([(START, 0), *((point.name, device) for point, device in cuts.devices.items())])


def _members(model: PipelineMixin, text: str) -> Sequence[Path]:
    _, found = find(model, text)
    if not isinstance(found, (list, tuple)):
        raise UserError(f"{text!r} is a {type(found).__name__}, but layers_per_ipu divides a list of layers.")
    return [find_layer(model, f"{text}[{index}]") for index in range(len(found))]


def _with_swaps(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def swapping(model: PipelineMixin, *arguments: Any, **keywords: Any) -> Any:
        with _as_parallelized(model):
            return call(model, *arguments, **keywords)

    return swapping


def _as_parallelized(model: PipelineMixin) -> ContextManager[None]:
    return _swapped_in(model, _cuts(model).swaps if _cuts(model).applied else {})


@contextlib.contextmanager
def _swapped_in(model: PipelineMixin, swaps: Mapping[Path, Any]) -> Iterator[None]:
    """An inner scope does nothing, or it would cover the split points that were put on the swapped layers."""
    cuts = _cuts(model)
    with contextlib.ExitStack() as scopes:
        if not cuts.swapped_in:
            cuts.swapped_in = True
            scopes.callback(setattr, cuts, "swapped_in", False)
            for path, layer in swaps.items():
                scopes.enter_context(replaced(model, path, lambda _: layer))  # noqa: B023  (called at once)
        yield
