"""BERT as the command line sees it."""

from pathlib import Path
from typing import Any, Dict, Mapping, Optional

from bert.export import export_model
from bert.keys import KEYS, PRETRAINING
from bert.settings import resolve
from bert.tasks import TASKS, Task
from bert.vocabulary import with_vocabulary
from bert.weights.description import DROPOUTS
from pipestages.errors import UserError
from pipestages.optim import rates
from pipestages.run import Config, Examples, Mode, Model, Program
from pipestages.run.model import Arrays, Shapes, program_of
from pipestages.run.storage import hub

HUGGING_FACE_FOLDER = "huggingface"


class BertModel(Model):
    """TensorFlow is imported where it is first needed, so that a mistake in the config is reported at once."""

    keys = KEYS
    verify_settings = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "glue_dropout_prob": 0}
    estimate_settings = {"trim_padding": False}

    def __init__(self, config: Config) -> None:
        super().__init__(resolve(config))
        self._tasks: Dict[str, Task] = {}
        if self._task.reads_text():
            self.config = with_vocabulary(self.config)
        rates.bert_schedule(self.config, self.config["num_train_steps"] or 2**31)  # Checks its keys, for `plan`.

    @classmethod
    def recognises(cls, settings: Mapping[str, Any]) -> bool:
        return "task" in settings or "num_attention_heads" in settings

    def kept_settings(self, saved: Mapping[str, Any]) -> Mapping[str, Any]:
        # Runs without hub_commits are from before dropout rates were taken from init_checkpoint.
        names = ["do_lower_case", *(() if hub.COMMITS.name in saved else DROPOUTS)]
        kept = {name: saved[name] for name in names if saved.get(name) is not None and name not in self.config.given}
        return {**kept, **hub.kept_commits(self.config, saved)}

    @property
    def _task(self) -> Task:
        """The data, which is read anew if a saved run keeps another tokenizer."""
        tokenizer = repr((self.config["do_lower_case"], self.config["hub_commits"]))
        if tokenizer not in self._tasks:
            self._tasks = {tokenizer: TASKS[self.config["task"]](self.config)}
        return self._tasks[tokenizer]

    def program(self, mode: Mode, learning_rate: Any) -> Program:
        from bert.program import pipeline_parts

        return program_of(*pipeline_parts(self.config, mode, learning_rate, self.automatic_assignment))

    def train_data(self, start: int) -> Any:
        return self._task.training_source().train_data(self.config["micro_batch_size"], self.config["seed"], start)

    def learning_rate(self, step: int) -> float:
        return rates.bert_schedule(self.config, self.train_steps())(step)

    def train_steps(self) -> int:
        config = self.config
        if config["num_train_steps"] is not None:
            return config["num_train_steps"]
        if config["epochs"] is None:
            raise UserError("The config does not say how long to train. Set num_train_steps or epochs.")
        global_batch = config["micro_batch_size"] * config["gradient_accumulation_count"] * config["replicas"]
        return max(int(config["epochs"] * self._task.epoch_size() / global_batch), 1)

    def examples(self, mode: Mode) -> Optional[Examples]:
        source = self._task.source(mode)
        return None if source is None else source.examples()

    def metrics(self, outputs: Arrays, folder: Path) -> Dict[str, float]:
        return self._task.metrics(outputs, folder)

    def write_predictions(self, outputs: Arrays, folder: Path) -> Path:
        written = None if self.config["generated_data"] else self._task.write_predictions(outputs, folder)
        return written or super().write_predictions(outputs, folder)

    def initial_weights(self, shapes: Shapes) -> Arrays:
        from bert.weights.load import load_weights

        return load_weights(self.config, shapes)

    def serving_inputs(self) -> Any:
        from pipestages.tfcompat import tf

        config = self.config
        fields = ["input_ids", "input_mask", "segment_ids"] + ["input_position"] * config["static_mask"]
        lengths = dict.fromkeys(fields, config["seq_length"])
        if config["task"] == PRETRAINING:
            lengths["masked_lm_positions"] = config["max_predictions_per_seq"]
        return {name: tf.TensorSpec([length], tf.int32) for name, length in lengths.items()}

    def export_weights(self, weights: Arrays, folder: Path) -> Optional[Path]:
        if self.config["groupbert"]:  # transformers has no such model.
            return None
        export_model(self.config, weights, folder / HUGGING_FACE_FOLDER, self._task.labels())
        return folder / HUGGING_FACE_FOLDER


MODEL = BertModel
