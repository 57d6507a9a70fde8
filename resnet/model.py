"""ResNet as the command line runs it."""

from pathlib import Path
from typing import Any, Dict, Mapping, Optional, Sequence

from pipestages import compose
from pipestages.errors import UserError
from pipestages.optim import rates
from pipestages.run import Config, Examples, Mode, Model, Program
from pipestages.run.model import Arrays, Shapes, program_of
from pipestages.run.storage import hub
from pipestages.run.storage.reading import saved_config
from pipestages.tfcompat import tf
from resnet import labels, pretrained, saved_runs, settings
from resnet.data import folders
from resnet.data.catalogue import DATASETS
from resnet.data.loaders import Loader, source_of
from resnet.data.source import MissingData, Source
from resnet.data.streams import GENERATED_EXAMPLES, Streams
from resnet.keys import KEYS
from resnet.loss import example_scores
from resnet.network import ResNet
from resnet.training import FIELDS, OUTPUTS, training_arguments

_LOGGED = ["loss", "accuracy"]
_GENERATED_EPOCH = 10_000  # Examples in an epoch of generated data that stands for a folder of unknown size.
_GRAPHCORE_STEPS_PER_CALL = 1000
_STEM = "all/stage0/conv0/weight"


class ResNetModel(Model):
    keys = KEYS
    verify_settings = {"BN_span": 1}

    def __init__(self, config: Config) -> None:
        super().__init__(settings.resolve(pretrained.described(config)))
        self._asked = config
        self._sources: Dict[Mode, Optional[Source]] = {}
        logging = self._logging()
        self.config = self.config.replace(**logging, **self._network_of_initial_weights())
        self.config = self.config.replace(steps_per_rate=self._steps_per_rate(logging.get("steps_per_logs")))

    def program(self, mode: Mode, learning_rate: Any) -> Program:
        config = self.config
        layers = compose.chain(ResNet.from_config(config, mode is Mode.TRAIN).named_layers(), value="image")
        splits, devices = config["pipeline_splits"], config["device_mapping"]
        assignment = self.automatic_assignment(layers) or compose.Assignment.split_before(layers, splits, devices)
        if mode is Mode.TRAIN:
            arguments = training_arguments(layers, assignment, config, learning_rate)
            arguments["outfeed_mask"] = [name not in _LOGGED for name in OUTPUTS]
            return program_of(arguments, _LOGGED, assignment)
        scores = ["loss", "accuracy"] + (["top5_accuracy"] if config["num_classes"] > 10 else [])
        network = compose.Network(layers, scores, lambda image, label: example_scores(image, label), fields=FIELDS)
        if mode is Mode.PREDICT:
            network = compose.Network(layers, {"logits": "image"})
        return program_of(compose.pipeline_arguments(network, assignment), list(network.outputs), assignment)

    def train_data(self, start: int) -> Any:
        loader = self._loader(Mode.TRAIN)
        return self._streams.generated(start) if loader is None else self._streams.training(loader, start)

    def examples(self, mode: Mode) -> Optional[Examples]:
        try:
            loader = self._loader(mode)
        except MissingData as error:
            hint = " To label your own images, set predict_file." if mode is Mode.PREDICT else ""
            raise MissingData(f"{error}{hint}") from None
        if loader is not None:
            return self._streams.in_order(loader)
        if self.config["generated_data"]:
            return Examples(self._streams.generated(0).unbatch().take(GENERATED_EXAMPLES), GENERATED_EXAMPLES)
        return None

    def train_steps(self) -> int:
        return self.config["num_train_steps"] or self._steps(self.config["epochs"])

    def steps_per_checkpoint(self) -> int:
        epochs, per_epoch = self.config["epochs_per_ckpt"], self.config["ckpts_per_epoch"]
        if "steps_per_ckpts" in self.config.given or (epochs is None and per_epoch is None):
            return super().steps_per_checkpoint()
        if epochs is None:
            epochs = per_epoch and 1 / per_epoch
        return self._steps(epochs) if epochs else 0

    def learning_rate(self, step: int) -> float:
        config, total = self.config, self.train_steps()
        peak = config["abs_learning_rate"] or 2 ** config["base_learning_rate_exponent"] * self._global_batch()
        warmup = self._steps(config["warmup_epochs"]) if config["warmup_epochs"] else 0
        schedule = rates.resnet_schedule(config, peak, total, warmup)
        return rates.held(schedule, config["steps_per_rate"] or 1, total)(step)

    def kept_settings(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        return {
            **pretrained.kept_settings(self.config, saved),
            **saved_runs.kept_network(self.config, saved),
            **saved_runs.kept_timing(self.config, saved),
            **saved_runs.kept_decays(self.config, self._asked, saved),
        }

    def initial_weights(self, shapes: Shapes) -> Arrays:
        if hub.is_model(self.config["init_checkpoint"]):
            return pretrained.import_weights(self.config, shapes)
        weights = dict(super().initial_weights(shapes))
        # Graphcore's fused preprocessing adds a fourth channel of zeros, whose weights therefore never counted.
        if _STEM in weights and weights[_STEM].shape[2:3] == (4,) and shapes[_STEM][2] == 3:
            weights.update({name: weights[name][:, :, :3] for name in weights if name.startswith(_STEM)})
        return weights

    def serving_inputs(self) -> Any:
        return {"image": tf.TensorSpec(self._streams.image_shape, tf.float32)}

    def write_predictions(self, outputs: Arrays, folder: Path) -> Path:
        """Writes each image's five likeliest classes to predictions.json, and the logits beside it."""
        super().write_predictions(outputs, folder)
        source = self._source(Mode.PREDICT)
        files = source.paths if isinstance(source, folders.Files) else None
        return labels.report(outputs["logits"], self._class_names(), files, folder)

    @property
    def _streams(self) -> Streams:
        return Streams(self.config)

    def _loader(self, mode: Mode) -> Optional[Loader]:
        source = self._source(mode)
        return None if source is None else Loader(self.config, self._read_as(mode), source)

    def _read_as(self, mode: Mode) -> Mode:
        return Mode.EVAL if mode is Mode.PREDICT and not self.config["predict_file"] else mode

    def _source(self, mode: Mode) -> Optional[Source]:
        """The examples of a mode, opened once."""
        mode = self._read_as(mode)
        if mode not in self._sources:
            self._sources[mode] = source_of(self.config, mode)
        return self._sources[mode]

    def _global_batch(self) -> int:
        return self.config["micro_batch_size"] * self.config["gradient_accumulation_count"] * self.config["replicas"]

    def _steps(self, epochs: float) -> int:
        """The steps in so many epochs. Without the data, as for `plan`, an epoch has its published size."""
        published = DATASETS[self.config["dataset"]].train_examples
        try:
            source = self._source(Mode.TRAIN)
        except MissingData:
            if published is None:
                raise
            source = None
        examples = (published or _GENERATED_EPOCH) if source is None else len(source)
        return max(1, round(epochs * examples / self._global_batch()))

    def _logging(self) -> Dict[str, int]:
        """logs_per_epoch as steps. As in Graphcore's configs, it also caps device_iterations."""
        config = self.config
        if config["logs_per_epoch"] is None or "steps_per_logs" in config.given:
            return {}
        published = DATASETS[config["dataset"]].train_examples  # Good enough here, and spares `eval` reading the data.
        epochs = 1 / config["logs_per_epoch"]
        steps = max(1, round(epochs * published / self._global_batch())) if published else self._steps(epochs)
        return {"steps_per_logs": steps, "device_iterations": min(config["device_iterations"], steps)}

    def _steps_per_rate(self, logging_interval: Optional[int]) -> int:
        """Graphcore reads the rate once a call. Its calls are long by default, which would make ours slow to stop."""
        steps, per_call = self.config["steps_per_rate"], self.config["device_iterations"]
        if steps is None:
            if logging_interval is None or "device_iterations" in self.config.given:
                return per_call
            return min(_GRAPHCORE_STEPS_PER_CALL, logging_interval)
        if steps % per_call:
            raise UserError(
                f"steps_per_rate is {steps}, but a call has one rate for its {per_call} steps (device_iterations). "
                f"Give a multiple of {per_call}."
            )
        return steps

    def _network_of_initial_weights(self) -> Dict[str, Any]:
        source = self.config["init_checkpoint"]
        may_differ = source and self.config["bottleneck_shortcut"] and not hub.is_model(source)
        saved = saved_config(source) if may_differ else None
        return saved_runs.kept_network(self.config, saved) if saved else {}

    def _class_names(self) -> Sequence[str]:
        classes = self.config["num_classes"]
        names = self.config["class_names"] or DATASETS[self.config["dataset"]].names
        names = names or pretrained.class_names(self.config) or ()
        return names if len(names) == classes else [str(index) for index in range(classes)]


MODEL = ResNetModel
