"""Loss scales in the graph: their values, their variables, and their handling of a step that is not finite."""

from typing import Any, Callable, Dict, Optional, Union

from pipestages.core.markers import skip_step_if
from pipestages.core.wrapper import GradientPairs
from pipestages.optim import settings
from pipestages.optim.gradients import gradients_of, map_gradients
from pipestages.optim.scales import NON_FINITE, DynamicScale, LossScale, ScaleByStep
from pipestages.tfcompat import tf

_SCOPE = "loss_scale/"


def loss_scale_state(graph: Optional[tf.Graph] = None) -> Dict[str, tf.Variable]:
    """The loss scale's variables, by name.

    A `DynamicScale` has `scale`, `good_steps` and `skipped_steps`, a `ScaleByStep` has `step`, and a number has none.

    Args:
        graph: the graph that holds them. None is the default graph.
    """
    variables = (graph or tf.get_default_graph()).get_collection(tf.GraphKeys.GLOBAL_VARIABLES, _SCOPE)
    return {variable.op.name[len(_SCOPE) :]: variable for variable in variables}


class LossScaler:
    """A static loss scale, and the base class of those that change."""

    def __init__(self, scale: Any) -> None:
        self._value = settings.positive("loss_scaling", scale)

    def value(self) -> Any:
        return self._value

    def run(self, update: Callable[[], tf.Operation], squares: GradientPairs) -> tf.Operation:
        """Run `update` if the gradients, which have these squared norms, are finite."""
        with tf.control_dependencies(gradients_of(map_gradients(_checked, squares))):
            return update()


class _ByStep(LossScaler):
    def __init__(self, scale: ScaleByStep) -> None:
        self._scales = scale.scales
        self._step = _state("step", 0)

    def value(self) -> tf.Tensor:
        begun = tf.reduce_sum(tf.cast(self._step >= tf.constant(list(self._scales)), tf.int32))
        return tf.gather(list(self._scales.values()), begun - 1)

    def run(self, update: Callable[[], tf.Operation], squares: GradientPairs) -> tf.Operation:
        with tf.control_dependencies([super().run(update, squares)]):
            return tf.group(self._step.assign_add(1, read_value=False))


class _Dynamic(LossScaler):
    def __init__(self, rule: DynamicScale) -> None:
        self._rule = rule
        self._scale = _state("scale", rule.initial)
        self._good_steps = _state("good_steps", 0)
        self._skipped_steps = _state("skipped_steps", 0)

    def value(self) -> tf.Tensor:
        return self._scale.read_value()

    def run(self, update: Callable[[], tf.Operation], squares: GradientPairs) -> tf.Operation:
        finite = tf.math.is_finite(tf.add_n(gradients_of(squares)))
        skip_step_if(tf.logical_not(finite))

        def apply() -> tf.Tensor:
            # Without the root scope, Adam's counters would be saved as cond/beta1_power.
            with tf.get_default_graph().name_scope(None), tf.control_dependencies([update()]):
                return tf.constant(True)

        return self._adjust(tf.cond(finite, apply, lambda: tf.constant(False)))

    def _adjust(self, applied: tf.Tensor) -> tf.Operation:
        rule, scale = self._rule, self.value()
        good_steps = tf.where(applied, self._good_steps + 1, 0)
        grows = good_steps >= rule.growth_interval
        scale = tf.where(applied, tf.where(grows, scale * rule.factor, scale), scale / rule.factor)
        return tf.group(
            self._scale.assign(tf.clip_by_value(scale, rule.minimum, rule.maximum), read_value=False),
            self._good_steps.assign(tf.where(grows, 0, good_steps), read_value=False),
            self._skipped_steps.assign_add(tf.where(applied, 0, 1), read_value=False),
        )


def scaler_for(scale: Union[float, LossScale]) -> LossScaler:
    kinds: Dict[type, Callable[[Any], LossScaler]] = {DynamicScale: _Dynamic, ScaleByStep: _ByStep}
    return kinds.get(type(scale), LossScaler)(scale)


def _state(name: str, initial: Union[int, float]) -> tf.Variable:
    with tf.init_scope(), tf.get_default_graph().name_scope(None):
        return tf.Variable(initial, name=_SCOPE + name, trainable=False, use_resource=True)


def _checked(square: tf.Tensor, variable: tf.Variable) -> tf.Tensor:
    return tf.debugging.check_numerics(
        square,
        f"{NON_FINITE} (first seen at {variable.name.rpartition(':')[0]}), so the step was not applied. "
        "Check the data, lower the learning rate or the loss scale, or use dynamic loss scaling.",
    )
