"""Each task's side of a run: which files it reads, how it is scored, and what it writes."""

import abc
import contextlib
from pathlib import Path
from typing import Dict, List, Optional, Sequence, Type

import numpy as np

from bert import data
from bert.config import from_config
from bert.data.paths import find_files
from bert.keys import GLUE, PRETRAINING, SQUAD
from bert.settings import label_count
from bert.vocabulary import load_tokenizer
from pipestages.base.filesystem.paths import as_path
from pipestages.base.notices import report_once
from pipestages.errors import UserError
from pipestages.run import Config, Mode
from pipestages.run.model import Arrays

_GENERATED_EXAMPLES = {Mode.TRAIN: 1024, Mode.EVAL: 64, Mode.PREDICT: 64}


class Task(abc.ABC):
    """The data of one config. Each file is read once, when it is first needed."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._shape = from_config(data.Shape, config)
        self._sources: Dict[Mode, Optional[data.Source]] = {}

    def source(self, mode: Mode) -> Optional[data.Source]:
        """None where the config names no data for the mode."""
        if mode not in self._sources:
            self._sources[mode] = self._generate(mode) if self._config["generated_data"] else self._read(mode)
        return self._sources[mode]

    def training_source(self) -> data.Source:
        source = self.source(Mode.TRAIN)
        if source is None:
            raise UserError("The config names no training data. Set train_file, or generated_data.")
        return source

    def epoch_size(self) -> float:
        return len(self.training_source())

    def reads_text(self) -> bool:
        """Whether the config names data that needs the tokenizer."""
        names_data = any(self._config[key] for key in ("train_file", "predict_file", "data_dir"))
        return names_data and not self._config["generated_data"]

    def labels(self) -> Sequence[str]:
        """The names of a classifier's logits."""
        return ()

    @abc.abstractmethod
    def metrics(self, outputs: Arrays, folder: Path) -> Dict[str, float]:
        """The scores of the evaluation outputs."""

    def write_predictions(self, outputs: Arrays, folder: Path) -> Optional[Path]:
        """Writes the task's own format, if it has one. The data must be real."""
        return None

    @abc.abstractmethod
    def _read(self, mode: Mode) -> Optional[data.Source]:
        """The examples in the mode's files."""

    def _generate(self, mode: Mode) -> data.Source:
        config, count = self._config, _GENERATED_EXAMPLES[mode]
        return data.generated(config["task"], self._shape, config["seed"], count, label_count(config))

    def _files(self, mode: Mode) -> Optional[str]:
        return self._config["train_file" if mode is Mode.TRAIN else "predict_file"]


class Pretraining(Task):
    def epoch_size(self) -> float:
        """One pass over the text, which the examples cover several times with different masks."""
        return super().epoch_size() / self._config["duplicate_factor"]

    def metrics(self, outputs: Arrays, folder: Path) -> Dict[str, float]:
        totals = {name: float(np.sum(rows, dtype=np.float64)) for name, rows in outputs.items()}
        tokens, examples = totals["mlm_weight"] or 1.0, len(outputs["nsp_loss"])
        mlm_loss, nsp_loss = totals["mlm_loss_sum"] / tokens, totals["nsp_loss"] / examples
        return {
            "loss": mlm_loss + nsp_loss,
            "mlm_loss": mlm_loss,
            "nsp_loss": nsp_loss,
            "mlm_acc": totals["mlm_correct"] / tokens,
            "nsp_acc": totals["nsp_correct"] / examples,
        }

    def reads_text(self) -> bool:
        with contextlib.suppress(UserError):  # Missing data is reported when it is needed.
            return super().reads_text() and any(_is_text(self._split(mode)) for mode in (Mode.TRAIN, Mode.EVAL))
        return False

    def _split(self, mode: Mode) -> List[str]:
        """`python -m bert.data` writes both splits to one folder, and neither may leak into the other."""
        patterns = self._files(mode)
        if patterns is None:
            return []
        own, other = ("train-", "held-out-") if mode is Mode.TRAIN else ("held-out-", "train-")
        files = find_files(patterns, f"{own}*.tfrecord*", "*.tfrecord*", "*.txt", expected=f"{other}*.tfrecord*")
        names = [as_path(file).name for file in files]
        kept = [file for file, name in zip(files, names) if not name.startswith(other)]
        if len(kept) == len(files) or not any(name.startswith(own) for name in names):
            return files
        report_once(f"Of {patterns}, {'training' if mode is Mode.TRAIN else 'evaluation'} leaves out {other}*.")
        return kept

    def _read(self, mode: Mode) -> Optional[data.Source]:
        files = self._split(mode)
        if not files:
            return None
        if not _is_text(files):
            return data.pretraining_records(files, self._shape)
        copies = self._config["duplicate_factor"] if mode is Mode.TRAIN else 1
        masking = data.Masking(duplicate_factor=copies)
        return data.pretraining_text(files, load_tokenizer(self._config), self._shape, masking)


def _is_text(files: Sequence[str]) -> bool:
    return bool(files) and all(file.lower().endswith(".txt") for file in files)


class Squad(Task):
    def metrics(self, outputs: Arrays, folder: Path) -> Dict[str, float]:
        if self._config["generated_data"]:
            return {}
        answers = self._answers(outputs)
        data.write_answers(answers, folder, self._may_abstain())
        return data.squad_metrics(self._windows.questions, answers)

    def write_predictions(self, outputs: Arrays, folder: Path) -> Optional[Path]:
        return folder / data.write_answers(self._answers(outputs), folder, self._may_abstain()).name

    def _stated_version(self) -> Optional[bool]:
        return self._config["version_2_with_negative"] if "version_2_with_negative" in self._config.given else None

    def _may_abstain(self) -> bool:
        stated = self._stated_version()
        return any(question.references == () for question in self._windows.questions) if stated is None else stated

    def _answers(self, outputs: Arrays) -> Dict[str, data.Answer]:
        decoding = from_config(data.Decoding, {**self._config, "version_2_with_negative": self._may_abstain()})
        return data.decode_answers(self._windows, outputs["start_logits"], outputs["end_logits"], decoding)

    def _read(self, mode: Mode) -> Optional[data.Source]:
        config, path = self._config, self._files(mode)
        if path is None:
            return None
        questions = data.read_squad(path, self._stated_version(), training=mode is Mode.TRAIN)
        tokenizer = load_tokenizer(config)
        windows = data.SquadWindows(questions, tokenizer, self._shape, config["doc_stride"], config["max_query_length"])
        if mode is not Mode.TRAIN:
            self._windows = windows
        return windows


class Glue(Task):
    _SPLITS = {Mode.TRAIN: "train", Mode.EVAL: "dev", Mode.PREDICT: "test"}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._rows: Dict[Mode, data.GlueRows] = {}

    def labels(self) -> Sequence[str]:
        name = self._config["task_name"]
        return () if name is None else data.glue_task(name).labels or ("score",)

    def metrics(self, outputs: Arrays, folder: Path) -> Dict[str, float]:
        scores = {} if self._config["generated_data"] else data.glue_metrics(self._rows[Mode.EVAL], outputs["logits"])
        return {"loss": float(np.mean(outputs["loss"], dtype=np.float64)), **scores}

    def write_predictions(self, outputs: Arrays, folder: Path) -> Optional[Path]:
        path = folder / "predictions.tsv"
        data.write_glue_predictions(self._rows[Mode.PREDICT], outputs["logits"], path)
        return path

    def _read(self, mode: Mode) -> Optional[data.Source]:
        config = self._config
        if config["task_name"] is None or config["data_dir"] is None:
            raise UserError(f"GLUE needs a task_name ({', '.join(data.GLUE_TASKS)}) and the data_dir of its TSV files.")
        self._rows[mode] = data.read_glue(data.glue_task(config["task_name"]), config["data_dir"], self._SPLITS[mode])
        return data.glue_examples(self._rows[mode], load_tokenizer(config), self._shape)


TASKS: Dict[str, Type[Task]] = {PRETRAINING: Pretraining, SQUAD: Squad, GLUE: Glue}
