"""`PipelinedModel`, the wrapper around a Keras model."""

import itertools
from typing import Any, Dict, Iterable, List, Optional, Sequence, Tuple

from pipestages.base.values import whole_number
from pipestages.compose.assignment import Assignment
from pipestages.compose.keras.data import Data, MicroBatch, as_dataset
from pipestages.compose.keras.epochs import Callbacks, scores_text, steps_of_each_epoch
from pipestages.compose.keras.executor import Executor
from pipestages.compose.keras.options import COUNT, Options
from pipestages.compose.keras.passes import Mode, Pass
from pipestages.compose.keras.stages import LayerAssignment, checked_stages
from pipestages.compose.keras.structure import Structure
from pipestages.compose.keras.versions import keras_of
from pipestages.compose.network import Network
from pipestages.compose.planning import auto_plan
from pipestages.errors import UserError
from pipestages.planner.search.plans import Plan
from pipestages.tfcompat import nest


class PipelinedModel:
    """Trains, evaluates and runs a Keras model as a pipeline. The weights and the optimizer's state stay the model's.

    Args:
        model: a Sequential or functional model, or a list of lists of layers, each list a stage.

    Attributes:
        model: the Keras model, to save or to use without a pipeline.

    Example:
        >>> import numpy as np
        >>> from pipestages.compose.keras import PipelinedModel
        >>> from tensorflow import keras
        >>> model = PipelinedModel([[keras.layers.Dense(8, activation="relu")], [keras.layers.Dense(1)]])
        >>> model.set_pipelining_options(gradient_accumulation_steps_per_replica=4)
        >>> model.compile("sgd", "mse")
        >>> x = np.random.randn(32, 4)
        >>> history = model.fit(x, x[:, :1], batch_size=4, epochs=2, verbose=0)
        >>> len(history.history["loss"])
        2
    """

    def __init__(self, model: Any) -> None:
        groups = [nest.flatten(group) for group in model] if isinstance(model, (list, tuple)) else []
        if [] in groups:
            raise UserError(f"Stage {groups.index([])} has no layers. Leave out its empty list.")
        layers = nest.flatten(groups)
        self._keras = keras_of(layers[-1] if layers else model)
        self.model = self._keras.api.Sequential(layers) if layers else model
        self._structure = Structure(self._keras, self.model)
        self._stages: Dict[str, int] = {}
        self._devices: Optional[Sequence[int]] = None
        self._options = Options({})
        self._planned: Dict[str, Any] = {}  # the keywords that go with automatic stages
        self._executors: Dict[Mode, Tuple[Any, Executor]] = {}
        if layers:
            stages = [stage for stage, group in enumerate(groups) for _ in group]
            self.set_pipeline_stage_assignment(stages[-len(self._structure.calls) :])  # an Input needs none

    def get_pipeline_stage_assignment(self) -> List[LayerAssignment]:
        """A new `LayerAssignment` for each call of a layer, in the order in which Keras runs them."""
        calls = self._structure.calls
        return [LayerAssignment(call.node.layer, self._stages.get(call.name), call.use) for call in calls]

    def set_pipeline_stage_assignment(self, assignment: Any) -> None:
        """Put each layer on a stage.

        Args:
            assignment: the list from `get_pipeline_stage_assignment` with its stages filled in, a stage number for
                each of its entries, or a `compose.Assignment`.
        """
        self._stages = checked_stages(self._structure.calls, assignment)
        self._devices = assignment.devices if isinstance(assignment, Assignment) else None
        self._planned = {}

    def set_pipelining_options(
        self, gradient_accumulation_steps_per_replica: Optional[int] = None, **rest: Any
    ) -> None:
        """Set the pipeline's options, in place of all earlier ones.

        Args:
            gradient_accumulation_steps_per_replica: the micro-batches of one weight update, on each replica. `fit`
                needs it; `evaluate` and `predict` also run with None.
            **rest: keywords of `pipeline()`, such as `device_mapping`, `pipeline_schedule` and `replicas`. The stages,
                inputs, queues, outfeed settings and optimizer function are refused.
        """
        self._options = Options({COUNT: gradient_accumulation_steps_per_replica, **rest})

    def compile(self, *arguments: Any, **keywords: Any) -> None:
        """Compile the Keras model.

        Args:
            *arguments: as for Keras' `compile`.
            **keywords: as for Keras' `compile`.
        """
        self.model.compile(*arguments, **keywords)

    def assignment(self) -> Assignment:
        """The stages and devices, as `compose` describes them."""
        if not self._stages:
            raise UserError("The layers have no stages yet. Call set_pipeline_stage_assignment first.")
        stages, mapping = self._stages, self._options.device_mapping
        groups = [[name for name in stages if stages[name] == stage] for stage in sorted(set(stages.values()))]
        return Assignment(groups, self._devices if mapping is None else mapping)

    def network(self, x: Any, y: Any = None, sample_weight: Any = None) -> Network:
        """The model in training as a `compose.Network`, for any graph, with copies of its present weights.

        Its fields are the flattened arrays of data like the given, and its outputs are `loss` and `examples`.

        Args:
            x: the inputs, as NumPy arrays, alone or in lists and dicts; or a batched `tf.data.Dataset`.
            y: the targets. Leave them out with a dataset, which gives `(x, y)` or `(x, y, sample_weight)`.
            sample_weight: each example's weight in the loss. None weighs them equally.
        """
        specs = self._prepared(Mode.FIT, Data(self._keras, x, y, sample_weight, None))
        return Pass(self._structure, Mode.FIT, specs, self_contained=True).network(self._order())

    def auto_plan(
        self, x: Any, y: Any = None, batch_size: Optional[int] = None, devices: int = 2, memory: Optional[float] = None
    ) -> Plan:
        """Time the layers on the first micro-batch, then set and return the fastest stages, schedule and recomputation.

        Args:
            x: the inputs, as NumPy arrays, alone or in lists and dicts; or a batched `tf.data.Dataset`.
            y: the targets. Leave them out with a dataset, which gives `(x, y)` or `(x, y, sample_weight)`.
            batch_size: the examples in one micro-batch. None is 32; a dataset is batched already.
            devices: the most devices that the plan may use.
            memory: the bytes that each device has. None sets no limit.
        """
        count, data = self._options.require_count(), Data(self._keras, x, y, None, batch_size)
        self._options.require_engine()
        recorded = Pass(self._structure, Mode.FIT, self._prepared(Mode.FIT, data), self_contained=True)
        (first,) = _not_empty(list(itertools.islice(data.micro_batches(), 1)))

        def make() -> Any:
            dataset = as_dataset([first], 1, recorded.forward.inputs).cache().repeat()
            return recorded.network(self._order()), recorded.training(self._options.reduction), dataset

        plan = auto_plan(make, count, devices, memory=memory, **self._options.for_planning())
        self.set_pipeline_stage_assignment(Assignment(plan.stages, plan.devices))
        self._planned, self._options = plan.options, self._options.replace(device_mapping=None)
        return plan

    def fit(
        self,
        x: Any,
        y: Any = None,
        batch_size: Optional[int] = None,
        epochs: int = 1,
        verbose: int = 1,
        callbacks: Optional[Sequence[Any]] = None,
        *,
        validation_data: Any = None,
        shuffle: bool = True,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: Optional[int] = None,
    ) -> Any:
        """Train the model, and return a Keras `History`. A batch is a micro-batch, and a step is a weight update.

        Args:
            x: the inputs, as NumPy arrays, alone or in lists and dicts; or a batched `tf.data.Dataset`.
            y: the targets. Leave them out with a dataset, which gives `(x, y)` or `(x, y, sample_weight)`.
            batch_size: the examples in one micro-batch. None is 32; a dataset is batched already.
            epochs: the epoch to stop at.
            verbose: 0 prints nothing, and any other value a line for each epoch.
            callbacks: Keras callbacks. They are called for training and for epochs, but not for batches.
            validation_data: `(x, y)`, `(x, y, sample_weight)` or a dataset, to evaluate after each epoch.
            shuffle: whether each pass takes the arrays in a new order. A dataset is never shuffled.
            sample_weight: each example's weight in the loss. None weighs them equally.
            initial_epoch: the epoch to start at, counted from 0.
            steps_per_epoch: the weight updates in an epoch. None makes an epoch one pass over the data.
        """
        self._options.require_count()
        numbers = range(whole_number("initial_epoch", initial_epoch, 0), whole_number("epochs", epochs, 0))
        data = Data(self._keras, x, y, sample_weight, batch_size)
        validation = None if validation_data is None else self._validation(validation_data, batch_size)
        if validation is not None:
            validation.require_end()
        stream = steps_of_each_epoch(data, shuffle, steps_per_epoch, self._options.step_size)
        executor = self._executor(Mode.FIT, data)
        with Callbacks(self._keras, self.model, callbacks or (), epochs, verbose) as hooks:
            for epoch in itertools.takewhile(lambda _: not self.model.stop_training, numbers):
                hooks.begin_epoch(epoch)
                (step,) = self._keras.read([self.model.optimizer.iterations])
                logs = self._measured(executor, next(stream), int(step))
                if validation is not None:
                    scores = self._measured(self._executor(Mode.EVALUATE, validation), validation.micro_batches())
                    logs.update(("val_" + name, value) for name, value in scores.items())
                hooks.end_epoch(epoch, logs)
        return hooks.history

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        batch_size: Optional[int] = None,
        verbose: int = 0,
        *,
        steps: Optional[int] = None,
        sample_weight: Any = None,
        return_dict: bool = False,
    ) -> Any:
        """Evaluate the model, and return the loss, or if there are metrics a list of the loss and their values.

        Args:
            x: the inputs, as NumPy arrays, alone or in lists and dicts; or a batched `tf.data.Dataset`.
            y: the targets. Leave them out with a dataset, which gives `(x, y)` or `(x, y, sample_weight)`.
            batch_size: the examples in one micro-batch. None is 32; a dataset is batched already.
            verbose: any value but 0 prints the scores.
            steps: how many micro-batches to evaluate. None takes all.
            sample_weight: each example's weight in the loss. None weighs them equally.
            return_dict: whether to return a dict of the scores by name instead.
        """
        data = Data(self._keras, x, y, sample_weight, batch_size)
        micro_batches = data.first(steps)
        scores = self._measured(self._executor(Mode.EVALUATE, data), micro_batches)
        if verbose:
            print(scores_text(scores), flush=True)
        values = [scores["loss"]] + [value for name, value in scores.items() if name != "loss"]
        return scores if return_dict else values if len(values) > 1 else values[0]

    def predict(self, x: Any, batch_size: Optional[int] = None, verbose: int = 0, steps: Optional[int] = None) -> Any:
        """Predict the model's outputs for every example, in order, as arrays.

        Args:
            x: the inputs, as NumPy arrays, alone or in lists and dicts; or a batched `tf.data.Dataset`.
            batch_size: the examples in one micro-batch. None is 32; a dataset is batched already.
            verbose: any value but 0 prints how many micro-batches there were.
            steps: how many micro-batches to predict. None takes all.
        """
        data = Data(self._keras, x, None, None, batch_size)
        micro_batches, executor = data.first(steps), self._executor(Mode.PREDICT, data)
        outputs = _not_empty(executor.run(micro_batches))
        if verbose:
            print(f"Predicted {len(outputs):,} micro-batches.", flush=True)
        return executor.joined(outputs)

    def _order(self) -> Assignment:
        return self.assignment() if self._stages else Assignment([[call.name for call in self._structure.calls]])

    def _measured(self, executor: Executor, micro_batches: Iterable[MicroBatch], step: int = 0) -> Dict[str, Any]:
        _not_empty(executor.run(micro_batches, step))
        return executor.metrics()

    def _validation(self, given: Any, batch_size: Optional[int]) -> Data:
        if hasattr(given, "element_spec"):
            return Data(self._keras, given, None, None, None)
        if not isinstance(given, (list, tuple)) or len(given) not in (2, 3):
            raise UserError("validation_data must be (x, y), (x, y, sample_weight) or a dataset.")
        return Data(self._keras, given[0], given[1], given[2] if len(given) == 3 else None, batch_size)

    def _executor(self, mode: Mode, data: Data) -> Executor:
        """The mode's executor. Building takes seconds, so it is kept until something that it was made from changes."""
        assignment, specs = self.assignment(), self._prepared(mode, data)
        trainable = [id(weight) for weight in self.model.trainable_weights]
        made_from = [self._options, self._keras.compilation(self.model), getattr(self.model, "optimizer", None)]
        key = (assignment, repr(specs), self._planned, trainable, list(map(id, made_from)), made_from)
        if mode not in self._executors or self._executors[mode][0] != key:
            options = self._options.or_else(self._planned)
            self._executors[mode] = key, Executor(Pass(self._structure, mode, specs), assignment, options)
        return self._executors[mode][1]

    def _prepared(self, mode: Mode, data: Data) -> Any:
        """Check that the model can run in this mode, and return the data's specs."""
        model = self.model
        self._keras.check_supported(model, mode.value)
        self._structure.build(data.specs[0])
        if mode is not Mode.PREDICT and getattr(model, "optimizer", None) is None:
            raise UserError(f"Call compile() before {mode.value}().")
        if mode is not Mode.PREDICT and data.specs[1] is None and model.loss:
            raise UserError(f"The loss needs targets. Give {mode.value}() a y, or a dataset of (x, y).")
        if mode is Mode.FIT and not model.trainable_weights:
            raise UserError(f"The model {model.name!r} has no trainable weights, so there is nothing to fit.")
        return data.specs


def _not_empty(outputs: List[List[Any]]) -> List[List[Any]]:
    if not outputs:
        raise UserError("The dataset is empty.")
    return outputs
