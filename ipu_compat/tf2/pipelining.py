"""`pipelining_ops.pipeline` in a `tf.function`: reads a step's elements, hands them to the eager door, and outfeeds."""

import inspect
from typing import Any, Callable, Dict, List, Optional, Sequence

from ipu_compat.emulation.computation import Computation, computation
from ipu_compat.symbols import NotSupported
from ipu_compat.tf2 import replicas, scope
from ipu_compat.tf2.feeds import IPUOutfeedQueue, iterator_of
from ipu_compat.tf2.steps import accumulator_dtype, dense, door_options
from ipu_compat.vendor.pipelines import pipelining
from ipu_compat.vendor.pipelines.arguments import checked_stages
from pipestages.base.values import whole_number
from pipestages.core.options import ReductionMethod
from pipestages.core.pipeline import checked_outputs
from pipestages.core.plain import as_list, call_stages
from pipestages.core.spec import Outputs, TrainingSpec
from pipestages.eager.batches import divided
from pipestages.eager.programs import Programs
from pipestages.eager.task import Head, Task, Training
from pipestages.tfcompat import is_tensor, nest, tf, with_autograph

_OURS = """
    computational_stages gradient_accumulation_count pipeline_depth repeat_count inputs infeed_queue outfeed_queue
    optimizer_function optimizer_stage outfeed_loss outfeed_mask accumulate_outfeed accumulate_outfeed_dtype
    reduction_method device_mapping
"""


class OptimizerFunctionOutput:
    """As in TensorFlow 1, but `opt` may be Keras' too. The pipeline differentiates, so a `tape` is not needed."""

    def __init__(
        self,
        opt: Any,
        loss: tf.Tensor,
        compute_gradients_args: Any = None,
        compute_gradients_kwargs: Any = None,
        apply_gradients_args: Any = None,
        apply_gradients_kwargs: Any = None,
        variables: Optional[Sequence[tf.Variable]] = None,
        tape: Any = None,
    ) -> None:
        if not hasattr(opt, "apply_gradients") or not is_tensor(loss):
            raise TypeError(f"Expected an optimizer and a tensor, not {type(opt).__name__} and {type(loss).__name__}.")
        if (
            isinstance(opt, tf.train.Optimizer)
            and type(opt).compute_gradients is not tf.train.Optimizer.compute_gradients
        ):
            raise NotSupported(
                f"{type(opt).__name__} has a compute_gradients of its own, which a pipeline in a tf.function cannot "
                "follow. Give the inner optimizer: its gradients are summed over the replicas."
            )
        given = {**dict(enumerate(compute_gradients_args or ())), **(compute_gradients_kwargs or {})}
        self.variables = given.pop(0, given.pop("var_list", variables))
        if given:
            raise NotSupported(f"Of the arguments for compute_gradients only var_list is supported, not {list(given)}.")
        self.opt, self.loss = opt, loss
        self.apply_gradients_args, self.apply_gradients_kwargs = (
            apply_gradients_args or (),
            apply_gradients_kwargs or {},
        )


def pipeline(*args: Any, **kwargs: Any) -> tf.Operation:
    bound = inspect.signature(pipelining.pipeline).bind(*args, **kwargs)
    bound.apply_defaults()
    given: Dict[str, Any] = dict(bound.arguments)
    if given["optimizer_stage"] is not None:
        raise NotSupported("optimizer_stage is from before TensorFlow 2. Use optimizer_function.")
    if given["pipeline_depth"] is not None:
        given["gradient_accumulation_count"] = given["pipeline_depth"]
    mapping = [max(0, *stage.devices) for stage in checked_stages(given)]
    with computation() as building:
        building.place(getattr(scope.current(), "ordinal", 0))
        step = _Step(building, given, mapping)

        def iterate(index: tf.Tensor) -> List[tf.Tensor]:
            step.run()
            return [index + 1]

        repeats = whole_number("repeat_count", given["repeat_count"], 1)
        tf.while_loop(lambda index: index < repeats, iterate, [0], parallel_iterations=1)
    return tf.no_op()


class _Step:
    """The door divides a batch along its first axis, so each element is a micro-batch with an extra axis of size 1."""

    def __init__(self, building: Computation, given: Dict[str, Any], mapping: List[int]) -> None:
        self._building, self._given, self._replicas = building, given, replicas.count(building, max(mapping))
        self._outputs = _checked_outputs(given)
        self._iterator = None if given["infeed_queue"] is None else iterator_of(given["infeed_queue"])
        self._inputs = [tf.convert_to_tensor(value) for value in as_list(given["inputs"])]
        count = given["gradient_accumulation_count"]
        known = tf.get_static_value(count)
        if known is None and self._replicas > 1:
            raise NotSupported("With replicas, gradient_accumulation_count cannot be a tensor. Pass a Python number.")
        self._count = (count if known is None else int(known)) * given["batch_serialization_iterations"]
        keywords = {name: value for name, value in given.items() if name not in _OURS.split()}
        options = door_options(1 if known is None else int(known), self._replicas, device_mapping=mapping, **keywords)
        self._update = _Update()
        training = Training(self._update.trained, self._update) if given["optimizer_function"] else None
        stages = [self._stage(stage, number == 0) for number, stage in enumerate(given["computational_stages"])]
        self._programs = Programs(Task(stages, self._head, training), options)

    def run(self) -> None:
        size = self._count * self._replicas
        inputs = [tf.repeat(value[None], size, 0) for value in self._inputs]
        share = tf.fill([size], 1 / tf.cast(self._count, tf.float64))
        batch = divided((share, inputs, self._elements(size)), size if isinstance(size, int) else tf.int32.max)
        outputs = self._programs(batch).outputs
        if nest.flatten(outputs):
            outputs = nest.map_structure(self._summed, outputs) if self._outputs.accumulate else outputs
            self._outputs.queue.enqueue_many(outputs, self._replicas)

    def _elements(self, size: Any) -> Any:
        if self._iterator is None:
            return ()
        spec = self._iterator.element_spec
        # Not get_next(), which is refused with replicas.
        return tf.map_fn(
            lambda _: self._iterator._next_internal(), tf.zeros([size]), parallel_iterations=1, fn_output_signature=spec
        )

    def _stage(self, entry: Any, is_first: bool) -> Callable[[Any], Any]:
        converted = list(map(with_autograph, entry)) if isinstance(entry, list) else with_autograph(entry)

        def stage(value: Any) -> Any:
            inputs, element = nest.map_structure(lambda field: field[0], value[1:]) if is_first else (value, ())
            with self._building.in_stage():
                return call_stages([converted], inputs, element)

        stage.__name__ = getattr(entry, "__name__", type(entry).__name__)
        return stage

    def _head(self, micro_batch: Any, last: Any) -> Head:
        function, loss = self._given["optimizer_function"], None
        outputs = last if isinstance(last, dict) else as_list(last)
        if function is not None:
            result = self._update.result = with_autograph(function)(*as_list(last))
            if not hasattr(result, "apply_gradients_args"):
                raise TypeError(f"optimizer_function must return an OptimizerFunctionOutput, not {result!r:.60}.")
            loss = tf.reduce_sum(result.loss)
            if ReductionMethod.parse(self._given["reduction_method"]) is not ReductionMethod.SUM:
                loss *= tf.cast(micro_batch[0][0], loss.dtype)
            outputs = result.loss if self._outputs.loss_only else _unmasked(outputs, self._outputs.mask)
        if nest.flatten(outputs) and self._outputs.queue is None:
            raise ValueError("The last computational stage has tensor outputs, but no outfeed_queue has been provided.")
        return Head(loss, nest.map_structure(lambda value: tf.convert_to_tensor(value)[None], outputs))

    def _summed(self, stack: tf.Tensor) -> tf.Tensor:
        """One entry for each replica."""
        stack = tf.cast(stack, accumulator_dtype(self._given["accumulate_outfeed_dtype"], stack[0]))
        return tf.stack([tf.reduce_sum(stack[replica :: self._replicas], 0) for replica in range(self._replicas)])


class _Update:
    """Stands for the optimizer, which is known only once `optimizer_function` has been traced."""

    result: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.result.opt, name)

    def trained(self, read: Sequence[tf.Variable]) -> List[tf.Variable]:
        given = getattr(self.result, "variables", None)
        return [variable for variable in read if variable.trainable] if given is None else list(given)

    def apply_gradients(self, pairs: Any) -> None:
        result = self.result
        result.opt.apply_gradients(dense(pairs), *result.apply_gradients_args, **result.apply_gradients_kwargs)


def _checked_outputs(given: Dict[str, Any]) -> Outputs:
    queue, mask = given["outfeed_queue"], tuple(map(bool, given["outfeed_mask"] or ()))
    if not (queue is None or isinstance(queue, IPUOutfeedQueue)):
        raise TypeError(f"outfeed_queue is not an instance of IPUOutfeedQueue, but of {type(queue).__name__}.")
    outputs = Outputs(queue, bool(given["outfeed_loss"]), mask, bool(given["accumulate_outfeed"]), None)
    function = given["optimizer_function"]
    return checked_outputs(outputs, function and TrainingSpec(function, None, ReductionMethod.SUM, None, 1))


def _unmasked(outputs: Any, mask: Sequence[bool]) -> Any:
    if mask and len(mask) != len(outputs):
        raise ValueError(f"outfeed_mask has {len(mask)} entries, but the last stage has {len(outputs)} outputs.")
    return [output for output, is_hidden in zip(outputs, mask) if not is_hidden] if mask else outputs
