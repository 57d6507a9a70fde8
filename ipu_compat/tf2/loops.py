"""`ipu.loops` and `ipu_compiler` in a `tf.function`, which keeps the effects in order by itself."""

from typing import Any, Callable, List, Optional, Sequence

from ipu_compat.emulation.computation import computation as building_computation
from ipu_compat.tf2.feeds import iterator_of
from ipu_compat.vendor.loops.body import Loop
from pipestages.core.plain import as_list, element_arguments
from pipestages.tfcompat import nest, tf, with_autograph

_Function = Callable[..., Any]


def compile(computation: _Function, inputs: Optional[Sequence[Any]] = None) -> Any:
    with building_computation():
        outputs = with_autograph(computation)(*nest.map_structure(tf.convert_to_tensor, list(inputs or ())))
    return (
        outputs if isinstance(outputs, dict) else [one for one in as_list(outputs) if not isinstance(one, tf.Operation)]
    )


def repeat(n: Any, body: _Function, inputs: Any = None, infeed_queue: Any = None, use_while_v1: bool = True) -> Any:
    return while_loop(None, body, inputs, infeed_queue, n)


def while_loop(
    condition: Optional[_Function],
    body: _Function,
    inputs: Any = None,
    infeed_queue: Any = None,
    maximum_iterations: Any = None,
    use_while_v1: bool = True,
) -> Any:
    """Nothing for no values, a tensor for one, and else a list."""
    iterator = None if infeed_queue is None else iterator_of(infeed_queue)
    values = [value if isinstance(value, tf.TensorArray) else tf.convert_to_tensor(value) for value in as_list(inputs)]

    def iterate(index: tf.Tensor, *carried: Any) -> List[Any]:
        element = () if iterator is None else iterator.get_next()
        return [index + 1, *loop.run_body(index, carried, *element_arguments(element))[0]]

    with building_computation() as building:
        loop = Loop(building, with_autograph(body), infeed_queue, maximum_iterations, condition)
        _, *values = tf.while_loop(
            lambda index, *carried: loop.goes_on(index, carried),
            iterate,
            [tf.constant(0), *values],
            parallel_iterations=1,
            return_same_structure=True,
        )
    return None if not values else values[0] if len(values) == 1 else values
