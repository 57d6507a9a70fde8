"""The base of optimizers that change one thing about another optimizer."""

from typing import Any, Iterable, List, Optional, Tuple

from pipestages.tfcompat import tf

GradientPairs = List[Tuple[Optional[tf.Tensor], tf.Variable]]


class OptimizerWrapper(tf.train.Optimizer):
    """An optimizer that passes every call on to `opt`, so that slots keep their names."""

    def __init__(self, opt: tf.train.Optimizer, name: Optional[str] = None) -> None:
        if not isinstance(opt, tf.train.Optimizer):
            raise TypeError(f"{type(self).__name__} wraps a tf.compat.v1.train.Optimizer, not {type(opt).__name__}.")
        super().__init__(use_locking=False, name=name or type(self).__name__)
        self.opt = opt

    def compute_gradients(self, loss: tf.Tensor, *args: Any, **kwargs: Any) -> GradientPairs:
        return self.opt.compute_gradients(loss, *args, **kwargs)

    def apply_gradients(self, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any) -> tf.Operation:
        return self.opt.apply_gradients(grads_and_vars, *args, **kwargs)

    def get_slot(self, var: tf.Variable, name: str) -> Optional[tf.Variable]:
        return self.opt.get_slot(var, name)

    def get_slot_names(self) -> List[str]:
        return self.opt.get_slot_names()

    def get_name(self) -> str:
        return self.opt.get_name()

    def variables(self) -> List[tf.Variable]:
        return self.opt.variables()
