"""The interface between the one run loop and a model."""

import abc
import enum
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, ClassVar, Dict, Mapping, Optional, Sequence, Tuple

import numpy as np

from pipestages.base.filesystem.files import atomic_write
from pipestages.base.notices import report_once
from pipestages.config.checked import Config
from pipestages.config.keys import Key, is_auto
from pipestages.errors import UserError

if TYPE_CHECKING:
    from pipestages.compose import Assignment, Layer
    from pipestages.planner.search.plans import Plan

Arrays = Mapping[str, np.ndarray]
Shapes = Mapping[str, Tuple[int, ...]]


class Mode(enum.Enum):
    """The purposes for which a model is built.

    Attributes:
        TRAIN: training.
        EVAL: scoring the evaluation data.
        PREDICT: prediction and export.
    """

    TRAIN = "train"
    EVAL = "eval"
    PREDICT = "predict"


@dataclass(frozen=True)
class Program:
    """What a model computes in one mode. The run loop pipelines it; `verify` and `export` also call it plainly.

    Attributes:
        stages: the computational stages, as for `pipeline()`.
        outputs: a name for each tensor that is outfed; not needed where the last stage returns a dict. In training
            they are averaged and logged, and one is "loss". Otherwise each has one row per example.
        optimizer_function: as for `pipeline()`, in training.
        inputs: as for `pipeline()`; in training, usually `[learning_rate]`.
        device_mapping: as for `pipeline()`.
        layers: the names of each stage's layers, for the allocation table.
        options: further keywords of `pipeline()`. They override those that come from the config's common keys.
    """

    stages: Sequence[Callable[..., Any]]
    outputs: Sequence[str] = ()
    optimizer_function: Optional[Callable[..., Any]] = None
    inputs: Sequence[Any] = ()
    device_mapping: Optional[Sequence[int]] = None
    layers: Optional[Sequence[Sequence[str]]] = None
    options: Mapping[str, Any] = field(default_factory=dict)


def program_of(arguments: Mapping[str, Any], outputs: Sequence[str], assignment: "Assignment") -> Program:
    """The program of `arguments`: what `compose.pipeline_arguments` gave for `assignment`, and further keywords."""
    options = {name: value for name, value in arguments.items() if name != "device_mapping"}
    stages, optimizer_function = options.pop("computational_stages"), options.pop("optimizer_function", None)
    inputs = options.pop("inputs", ())
    return Program(stages, outputs, optimizer_function, inputs, assignment.devices, assignment.stages, options)


@dataclass(frozen=True)
class Examples:
    """The examples to evaluate or predict.

    Attributes:
        dataset: a finite `tf.data.Dataset` of single examples, in order.
        count: how many it holds.
        by_number: makes a dataset of micro-batches from one of their examples' numbers, and the micro-batch size. With
            it, each worker of a cluster reads only its own examples.
    """

    dataset: Any
    count: int
    by_number: Optional[Callable[[Any, int], Any]] = None


class Model(abc.ABC):
    """A model as the command line sees it. Only `program`, `train_data` and `learning_rate` are required.

    Each mode is built in a fresh default graph, so keep no tensors on the instance. `__init__` and `program` must
    work without the data, because `pipestages plan` calls them.

    Attributes:
        keys: the model's config keys. One with the name of a common key replaces it.
        verify_settings: settings that `verify` lays over the config, to switch off what a plain loop cannot
            reproduce, such as dropout.
        estimate_settings: settings that `plan` lays over the config to estimate costs from shapes, if some would
            otherwise be unknown until a step runs.
        config: the config. `__init__` may replace it with `config.replace(...)`, to fill in derived values.
        plan: what the planner chose under `pipeline_splits: auto`. The commands set it.
    """

    keys: ClassVar[Sequence[Key]] = ()
    verify_settings: ClassVar[Mapping[str, Any]] = {}
    estimate_settings: ClassVar[Mapping[str, Any]] = {}
    plan: Optional["Plan"] = None

    def __init__(self, config: Config) -> None:
        self.config = config

    @classmethod
    def recognises(cls, settings: Mapping[str, Any]) -> bool:
        """Whether a config without a `model` key is meant for this model. By default none is.

        Args:
            settings: the raw config, with its keys in lower case and its values unchecked.
        """
        return False

    @abc.abstractmethod
    def program(self, mode: Mode, learning_rate: Any) -> Program:
        """The model's `Program` for one mode: its stages, outputs and optimizer.

        Args:
            mode: the `Mode` to build for.
            learning_rate: a float32 scalar tensor in training, and otherwise None.
        """

    @abc.abstractmethod
    def train_data(self, start: int) -> Any:
        """The training data: an endless `tf.data.Dataset` of micro-batches.

        Exact resume rests on this: a micro-batch, with its augmentation, must depend on the config and on its own
        position only. `pipestages.run.data.shuffled_indices` gives such a stream.

        Args:
            start: how many micro-batches to leave out at the beginning.
        """

    @abc.abstractmethod
    def learning_rate(self, step: int) -> float:
        """The learning rate of one weight update.

        Args:
            step: the update's number, counted from 0.
        """

    def automatic_assignment(self, layers: Sequence["Layer"]) -> Optional["Assignment"]:
        """The planner's `Assignment` under `pipeline_splits: auto`, and otherwise None. Call it in `program`.

        It needs `PLANNER_KEYS`. Until there is a plan each layer is a stage, which is how the planner measures them.

        Args:
            layers: the network's layers, in order.
        """
        from pipestages.compose.planning import Assignment, spread_evenly

        if not is_auto(self.config):
            return None
        if "device_mapping" in self.config.given:
            shards = self.config["shards"]
            report_once(f"device_mapping has no effect: pipeline_splits is auto, for up to {shards} devices (shards).")
        if self.plan is None:
            return spread_evenly(layers, self.config["shards"])
        return Assignment(self.plan.stages, self.plan.devices)

    def train_steps(self) -> int:
        """How many weight updates the whole run has."""
        if self.config["num_train_steps"] is None:
            raise UserError("The config does not say how long to train. Set num_train_steps.")
        return self.config["num_train_steps"]

    def kept_settings(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        """The settings that a saved run keeps, where a default has changed since it began. By default there are none.

        They replace those in `config` before the two configs are compared, and before `program` is called.

        Args:
            saved: the config in the run's checkpoint. It lacks the keys that are newer than the run.
        """
        return {}

    def steps_per_checkpoint(self) -> int:
        """Steps between checkpoints; 0 saves only at the end."""
        return self.config["steps_per_ckpts"]

    def examples(self, mode: Mode) -> Optional[Examples]:
        """The `Examples` to evaluate or predict, or None if the config names none. The run loop batches them.

        Args:
            mode: `Mode.EVAL` or `Mode.PREDICT`.
        """
        return None

    def metrics(self, outputs: Arrays, folder: Path) -> Dict[str, float]:
        """Score the evaluation, as numbers by name. The default is the mean of each output.

        Args:
            outputs: arrays by name, with one row per example, in order.
            folder: a local folder in which it may write files. It is the run's, or is copied to the run's in a store.
        """
        return {name: float(np.mean(rows, dtype=np.float64)) for name, rows in outputs.items()}

    def write_predictions(self, outputs: Arrays, folder: Path) -> Path:
        """Write the predictions, and return the main file. The default is `predictions.npz`.

        Args:
            outputs: arrays by name, with one row per example, in order.
            folder: where to write, as for `metrics`.
        """
        target = folder / "predictions.npz"
        with atomic_write(target, "wb") as file:
            np.savez(file, **outputs)  # type: ignore[arg-type]
        return target

    def initial_weights(self, shapes: Shapes) -> Arrays:
        """The values in `init_checkpoint`, by variable name. It is called only when that key is set.

        The run loop assigns what matches, refuses a wrong shape, and lists what was loaded, dropped or left as
        initialised. The default reads a TensorFlow checkpoint.

        Args:
            shapes: the shapes of the graph's variables by name, optimizer state included.
        """
        from pipestages.run.storage.reading import read_weights

        return read_weights(self.config["init_checkpoint"])

    def serving_inputs(self) -> Any:
        """One example to predict, as a structure of `tf.TensorSpec`. None takes it from `examples`."""
        return None

    def export_weights(self, weights: Arrays, folder: Path) -> Optional[Path]:
        """Write the weights in another library's layout, and return the path. The default writes none, and gives None.

        Args:
            weights: the trained values, by variable name.
            folder: where to write.
        """
        return None
