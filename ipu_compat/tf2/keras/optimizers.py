"""`ipu_tensorflow_addons.keras.optimizers`, whose state may have another dtype than the weights."""

import re
from typing import Any, Dict, Mapping, Optional, Sequence, Tuple

from ipu_compat.tf2.keras import keras
from pipestages.tfcompat import tf

_registered = keras.utils.register_keras_serializable("ipu_tensorflow_addons")
_Base: Any = keras.optimizers.legacy.Optimizer
_HINTS = ("optimizer_compute_precisions", "outline_apply_gradients", "outline_apply_gradients_kwargs")


class _Optimizer(_Base):
    """
    Args:
        hypers: the numbers that may change in training.
        slots: for each slot, the name of the setting that has its dtype.
        settings: the other arguments, which become attributes.
    """

    def __init__(
        self, name: str, kwargs: Dict[str, Any], hypers: Dict[str, Any], slots: Mapping[str, str], **settings: Any
    ) -> None:
        super().__init__(name, **{key: value for key, value in kwargs.items() if key not in _HINTS})
        hypers.update(learning_rate=kwargs.get("lr", hypers["learning_rate"]), decay=self._initial_decay)
        for key, value in hypers.items():
            self._set_hyper(key, value)
        settings.update(
            {key: tf.as_dtype(settings[key]).name for key in settings if key.endswith("_dtype") and settings[key]}
        )
        self.__dict__.update(settings, _settings=settings, _slot_dtypes=slots)

    def get_config(self) -> Dict[str, Any]:
        hypers = {name: self._serialize_hyperparameter(name) for name in self._hyper}
        return {**super().get_config(), **hypers, **self._settings}

    def _create_slots(self, variables: Sequence[tf.Variable]) -> None:
        for slot, setting in self._slot_dtypes.items():
            for variable in variables:
                # Keras makes a slot in the dtype of its variable, unless it is given the first value.
                dtype = self._settings[setting] or variable.dtype
                with tf.init_scope():
                    self._add_slot(variable, slot, dtype)

    def _add_slot(self, variable: tf.Variable, slot: str, dtype: Any) -> None:
        def create(next_creator: Any, **arguments: Any) -> tf.Variable:
            return next_creator(
                **{**arguments, "dtype": dtype, "initial_value": lambda: tf.zeros(variable.shape, dtype)}
            )

        with tf.variable_creator_scope(create):
            self.add_slot(variable, slot)

    def _resource_apply_dense(self, grad: tf.Tensor, var: tf.Variable, apply_state: Any = None) -> tf.Operation:
        dtype = tf.float64 if var.dtype == tf.float64 else tf.float32
        slots = {name: tf.cast(self.get_slot(var, name), dtype) for name in self._slot_dtypes}
        weight = tf.cast(var, dtype)
        change, slots = self._change(tf.cast(grad, dtype), weight, slots, var.name)
        targets = [(var, weight - change), *((self.get_slot(var, name), value) for name, value in slots.items())]
        return tf.group(*(target.assign(tf.cast(value, target.dtype), read_value=False) for target, value in targets))

    def _resource_apply_sparse(
        self, grad: Any, var: tf.Variable, indices: Any, apply_state: Any = None
    ) -> tf.Operation:
        return self._resource_apply_dense(tf.unsorted_segment_sum(grad, indices, var.shape[0]), var)

    def _change(self, gradient: Any, weight: Any, slots: Dict[str, Any], name: str) -> Tuple[Any, Dict[str, Any]]:
        """What to subtract from the weight, and the slots' new values."""
        raise NotImplementedError

    def _adam_direction(self, gradient: tf.Tensor, slots: Dict[str, Any]) -> Tuple[tf.Tensor, Dict[str, Any]]:
        beta_1, beta_2 = (self._get_hyper(name, gradient.dtype) for name in ("beta_1", "beta_2"))
        m = beta_1 * slots["m"] + (1 - beta_1) * gradient
        v = beta_2 * slots["v"] + (1 - beta_2) * tf.square(gradient)
        new = {"m": m, "v": v, **({"vhat": tf.maximum(slots["vhat"], v)} if "vhat" in slots else {})}
        v, step = new.get("vhat", v), tf.cast(self.iterations + 1, gradient.dtype)
        if self.debiasing:
            m, v = m / (1 - beta_1**step), v / (1 - beta_2**step)
        return m / (tf.sqrt(v) + self.epsilon), new


@_registered
class AdamIpuOptimizer(_Optimizer):
    """Unlike Keras' Adam, it adds epsilon to the root of the debiased second moment."""

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        name: str = "Adam",
        m_dtype: Any = None,
        v_dtype: Any = None,
        vhat_dtype: Any = None,
        debiasing: bool = True,
        **kwargs: Any,
    ) -> None:
        hypers = {"learning_rate": learning_rate, "beta_1": beta_1, "beta_2": beta_2}
        slots = {slot: f"{slot}_dtype" for slot in ("m", "v", "vhat")[: 3 if amsgrad else 2]}
        dtypes = {"m_dtype": m_dtype, "v_dtype": v_dtype, "vhat_dtype": vhat_dtype}
        super().__init__(name, kwargs, hypers, slots, epsilon=epsilon, amsgrad=amsgrad, debiasing=debiasing, **dtypes)

    def _change(self, gradient: Any, weight: Any, slots: Dict[str, Any], name: str) -> Tuple[Any, Dict[str, Any]]:
        direction, slots = self._adam_direction(gradient, slots)
        return self._decayed_lr(weight.dtype) * direction, slots


@_registered
class LAMBIpuOptimizer(_Optimizer):
    """LAMB (arXiv 1904.00962). The exclusions are regular expressions; the second defaults to the first."""

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: float = 1e-6,
        weight_decay_rate: Any = 0.0,
        exclude_from_weight_decay: Optional[Sequence[str]] = None,
        exclude_from_layer_adaptation: Optional[Sequence[str]] = None,
        name: str = "LAMB",
        debiasing: bool = True,
        m_dtype: Any = None,
        v_dtype: Any = None,
        weight_norm_clip: Optional[float] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            name,
            kwargs,
            {
                "learning_rate": learning_rate,
                "beta_1": beta_1,
                "beta_2": beta_2,
                "weight_decay_rate": weight_decay_rate,
            },
            {"m": "m_dtype", "v": "v_dtype"},
            epsilon=epsilon,
            exclude_from_weight_decay=exclude_from_weight_decay,
            exclude_from_layer_adaptation=exclude_from_layer_adaptation or exclude_from_weight_decay,
            debiasing=debiasing,
            m_dtype=m_dtype,
            v_dtype=v_dtype,
            weight_norm_clip=weight_norm_clip,
        )

    def _change(self, gradient: Any, weight: Any, slots: Dict[str, Any], name: str) -> Tuple[Any, Dict[str, Any]]:
        direction, slots = self._adam_direction(gradient, slots)
        if not _matches(self.exclude_from_weight_decay, name):
            direction += self._get_hyper("weight_decay_rate", weight.dtype) * weight
        if not _matches(self.exclude_from_layer_adaptation, name):
            size, length = tf.norm(weight), tf.norm(direction)
            size = size if self.weight_norm_clip is None else tf.minimum(size, self.weight_norm_clip)
            direction *= tf.where_v2(tf.minimum(size, length) > 0, size / length, 1)
        return self._decayed_lr(weight.dtype) * direction, slots


@_registered
class SGDIpuOptimizer(_Optimizer):
    """Keras' SGD, whose velocity includes the learning rate."""

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: Any = 0.0,
        nesterov: bool = False,
        name: str = "SGD",
        momentum_accum_dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        slots = {} if isinstance(momentum, (int, float)) and not momentum else {"momentum": "momentum_accum_dtype"}
        hypers = {"learning_rate": learning_rate, "momentum": momentum}
        super().__init__(name, kwargs, hypers, slots, nesterov=nesterov, momentum_accum_dtype=momentum_accum_dtype)

    def _change(self, gradient: Any, weight: Any, slots: Dict[str, Any], name: str) -> Tuple[Any, Dict[str, Any]]:
        step, momentum = self._decayed_lr(weight.dtype) * gradient, self._get_hyper("momentum", weight.dtype)
        if not slots:
            return step, slots
        velocity = momentum * slots["momentum"] - step
        return step - momentum * velocity if self.nesterov else -velocity, {"momentum": velocity}


def _matches(patterns: Optional[Sequence[str]], name: str) -> bool:
    return any(re.search(pattern, name.rpartition(":")[0]) for pattern in patterns or ())
