"""`PipelinedModel`, the wrapper around a Keras model."""

from typing import Any, Dict, List, Optional, Sequence

from pipestages.compose.assignment import Assignment
from pipestages.compose.keras import saving
from pipestages.compose.keras.network import TracedModel
from pipestages.compose.keras.planning import finest_division
from pipestages.compose.keras.runs import Runner, Setting, require_count
from pipestages.compose.keras.stages import Division, LayerAssignment, assigned, cut_at
from pipestages.compose.keras.structure import Structure
from pipestages.compose.keras.tasks import Mode, ModelTask
from pipestages.compose.keras.versions import keras_of
from pipestages.compose.network import Network
from pipestages.eager.batches import Layout
from pipestages.eager.options import COUNT, Options
from pipestages.eager.planning import plan_task
from pipestages.errors import UserError
from pipestages.planner.search.plans import Plan
from pipestages.tfcompat import nest


class PipelinedModel:
    """Trains, evaluates and runs a Keras model as a pipeline, on the model's own weights and with Keras' own loops.

    Whatever it does not define itself, such as `compile` and `summary`, is the model's.

    Args:
        model: any Keras model; or a list of lists of layers, each list a stage.
        cuts: the paths of the layers at which the second and later stages start, such as "backbone/block_3". With
            None the stages are set later.

    Attributes:
        model: the Keras model.

    Example:
        >>> import numpy as np
        >>> from pipestages.compose.keras import PipelinedModel
        >>> from tensorflow import keras
        >>> layers = [keras.layers.Dense(8, activation="relu"), keras.layers.Dense(1, name="head")]
        >>> model = PipelinedModel(keras.Sequential(layers), cuts=["head"])
        >>> model.set_pipelining_options(gradient_accumulation_steps_per_replica=4)
        >>> model.compile("sgd", "mse")
        >>> x = np.random.randn(32, 4)
        >>> history = model.fit(x, x[:, :1], batch_size=4, epochs=2, verbose=0)
        >>> len(history.history["loss"])
        2
    """

    def __init__(self, model: Any, cuts: Optional[Sequence[str]] = None) -> None:
        groups = [nest.flatten(group) for group in model] if isinstance(model, (list, tuple)) else []
        if [] in groups:
            raise UserError(f"Stage {groups.index([])} has no layers. Leave out its empty list.")
        if groups and cuts is not None:
            raise UserError("The lists of layers are the stages already. Leave out cuts.")
        layers = nest.flatten(groups)
        self._keras = keras_of(layers[-1] if layers else model)
        self.model = self._keras.api.Sequential(layers) if layers else model
        self._structure, self._runner = Structure(self._keras, self.model), Runner(self._keras, self.model)
        self._division: Optional[Division] = None if cuts is None else cut_at(self._structure, cuts)
        self._options = Options({})
        self._implied: Dict[str, Any] = {}  # the keywords that go with the stages: their devices, and a plan's
        self._current: Optional[Setting] = None
        if layers:
            stages = [stage for stage, group in enumerate(groups) for _ in group]
            self.set_pipeline_stage_assignment(stages[-len(self._structure.calls) :])  # an Input needs none

    def __getattr__(self, name: str) -> Any:
        if name == "model" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "model" or name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self.model, name, value)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        """Call the Keras model, without a pipeline.

        Args:
            *arguments: as for the model.
            **keywords: as for the model.
        """
        return self.model(*arguments, **keywords)

    def get_pipeline_stage_assignment(self) -> List[LayerAssignment]:
        """A new `LayerAssignment` for each call of a layer, in the order in which Keras runs them."""
        stages = self._division.stages if self._division else {}
        return [LayerAssignment(call.layer, stages.get(call.name), call.use) for call in self._structure.calls]

    def set_pipeline_stage_assignment(self, assignment: Any) -> None:
        """Put each layer on a stage.

        Args:
            assignment: the list from `get_pipeline_stage_assignment` with its stages filled in, a stage number for
                each of its entries, or a `compose.Assignment`.
        """
        self._division, self._current = assigned(self._structure, assignment), None
        self._implied = {"device_mapping": list(assignment.devices)} if isinstance(assignment, Assignment) else {}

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
        self._options, self._current = Options({COUNT: gradient_accumulation_steps_per_replica, **rest}), None

    def assignment(self) -> Assignment:
        """The stages and devices, as `compose` describes them."""
        division, options = self._setting()
        return Assignment(division.groups, options.keywords.get("device_mapping"))

    def network(self, x: Any, y: Any = None, sample_weight: Any = None) -> Network:
        """The model in training as a `compose.Network`, for any graph, with copies of its present weights.

        Its fields are the flattened arrays of data like the given, and its outputs are `loss` and `examples`.

        Args:
            x: the inputs, as for `fit`.
            y: the targets. Leave them out with a dataset, which gives `(x, y)` or `(x, y, sample_weight)`.
            sample_weight: each example's weight in the loss. None weighs them equally.
        """
        first = self._runner.first_micro_batch(x=x, y=y, sample_weight=sample_weight, batch_size=None)
        batch = self._keras.batch(self.model, [first])
        known = Layout(1, tuple(nest.flatten(x.element_spec))) if hasattr(x, "element_spec") else batch.layout
        alike = [spec.shape.rank for spec in known.specs] == [spec.shape.rank for spec in batch.layout.specs]
        batch = batch._replace(layout=batch.layout.including(known if alike else batch.layout))
        division = self._division or assigned(self._structure, [0] * len(self._structure.calls))
        return TracedModel(self._keras, self.model, division.one_for_each(), batch).network()

    def auto_plan(
        self, x: Any, y: Any = None, batch_size: Optional[int] = None, devices: int = 2, memory: Optional[float] = None
    ) -> Plan:
        """Time the layers on the first micro-batch, then set and return the fastest stages, schedule and recomputation.

        Args:
            x: the inputs, as for `fit`.
            y: the targets. Leave them out with a dataset, which gives `(x, y)` or `(x, y, sample_weight)`.
            batch_size: the examples in one micro-batch. None is 32; a dataset is batched already.
            devices: the most devices that the plan may use.
            memory: the bytes that each device has. None sets no limit.
        """
        require_count(self._options)
        first = self._runner.first_micro_batch(x=x, y=y, batch_size=batch_size)
        division = finest_division(self._structure, self._keras.batch(self.model, [first]), devices)
        task = ModelTask(self._keras, self.model, division, Mode.FIT).task(whole_batch=False)
        options, names = self._options.replace(device_mapping=None), [group[0] for group in division.groups]
        with self._keras.leaving_no_trace(self.model):
            plan = plan_task(task, names, self._keras.unpacked(first), options, devices, memory, self._keras.read)
        self.set_pipeline_stage_assignment(Assignment(plan.stages, plan.devices))
        self._implied, self._options = {**plan.options, **self._implied}, options
        return plan

    def fit(
        self,
        x: Any,
        y: Any = None,
        batch_size: Optional[int] = None,
        epochs: int = 1,
        verbose: Any = 1,
        callbacks: Optional[Sequence[Any]] = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        **rest: Any,
    ) -> Any:
        """Run Keras' `fit`, and return its `History`. A batch is a micro-batch, and a step is a weight update.

        Args:
            x: the inputs: arrays, a batched `tf.data.Dataset`, a generator, or whatever else Keras takes.
            y: the targets. Leave them out where `x` gives `(x, y)` or `(x, y, sample_weight)`.
            batch_size: the examples in one micro-batch. None is 32; a dataset is batched already.
            epochs: the epoch to stop at.
            verbose: 0 prints nothing, 1 a progress bar, and 2 a line for each epoch.
            callbacks: Keras callbacks. Their batches are steps.
            validation_split: the share of the arrays, at their end, to validate on.
            validation_data: what to evaluate after each epoch. None is nothing.
            **rest: Keras' other arguments. `steps_per_epoch` and `validation_steps` count steps.
        """
        rest.update(x=x, y=y, batch_size=batch_size, epochs=epochs, verbose=verbose, callbacks=callbacks)
        rest.update(validation_split=validation_split, validation_data=validation_data)
        return self._runner.loop(Mode.FIT, self._setting(), {"steps_per_epoch": None, **rest})

    def evaluate(self, x: Any, y: Any = None, batch_size: Optional[int] = None, verbose: Any = 0, **rest: Any) -> Any:
        """Run Keras' `evaluate`, and return the loss, or if there are metrics a list of the loss and their values.

        Args:
            x: the inputs, as for `fit`.
            y: the targets, as for `fit`.
            batch_size: the examples in one micro-batch. None is 32; a dataset is batched already.
            verbose: as for `fit`.
            **rest: Keras' other arguments, such as `sample_weight` and `return_dict`. `steps` counts micro-batches.
        """
        rest.update(x=x, y=y, batch_size=batch_size, verbose=verbose)
        return self._runner.loop(Mode.EVALUATE, self._setting(), {"steps": None, **rest})

    def predict(
        self, x: Any, batch_size: Optional[int] = None, verbose: Any = 0, steps: Optional[int] = None, **rest: Any
    ) -> Any:
        """Run Keras' `predict`, and return the model's outputs for every example, in order.

        Args:
            x: the inputs, as for `fit`.
            batch_size: the examples in one micro-batch. None is 32; a dataset is batched already.
            verbose: as for `fit`.
            steps: how many micro-batches to predict. None takes all.
            **rest: Keras' other arguments, such as `callbacks`.
        """
        rest.update(x=x, batch_size=batch_size, verbose=verbose, steps=steps)
        return self._runner.loop(Mode.PREDICT, self._setting(), rest)

    def train_on_batch(self, *arguments: Any, **keywords: Any) -> Any:
        """Make one weight update on a batch, which is divided into a step's micro-batches.

        Args:
            *arguments: as for Keras' method.
            **keywords: as for Keras' method.
        """
        return self._runner.on_batch(Mode.FIT, self._setting(), *arguments, **keywords)

    def test_on_batch(self, *arguments: Any, **keywords: Any) -> Any:
        """Evaluate a batch, which is divided into a step's micro-batches.

        Args:
            *arguments: as for Keras' method.
            **keywords: as for Keras' method.
        """
        return self._runner.on_batch(Mode.EVALUATE, self._setting(), *arguments, **keywords)

    def predict_on_batch(self, x: Any) -> Any:
        """Predict a batch, which is divided into a step's micro-batches.

        Args:
            x: as for Keras' method.
        """
        return self._runner.on_batch(Mode.PREDICT, self._setting(), x)

    def save(self, filepath: Any, *arguments: Any, **keywords: Any) -> Any:
        """Run Keras' `save`. An earlier file is replaced only once the new one is whole.

        Args:
            filepath: a local path, or an address such as `gs://bucket/model.keras`.
            *arguments: as for Keras' method.
            **keywords: as for Keras' method.
        """
        return saving.save(self.model.save, filepath, *arguments, **keywords)

    def save_weights(self, filepath: Any, *arguments: Any, **keywords: Any) -> Any:
        """Run Keras' `save_weights`. An earlier file is replaced only once the new one is whole.

        Args:
            filepath: as for `save`.
            *arguments: as for Keras' method.
            **keywords: as for Keras' method.
        """
        return saving.save(self.model.save_weights, filepath, *arguments, **keywords)

    def load_weights(self, filepath: Any, *arguments: Any, **keywords: Any) -> Any:
        """Run Keras' `load_weights`.

        Args:
            filepath: as for `save`.
            *arguments: as for Keras' method.
            **keywords: as for Keras' method.
        """
        return saving.load(self.model.load_weights, filepath, *arguments, **keywords)

    def _setting(self) -> Setting:
        if self._division is None:
            raise UserError("The layers have no stages yet. Give cuts, or call set_pipeline_stage_assignment first.")
        self._current = self._current or Setting(self._division, self._options.or_else(self._implied))
        return self._current
