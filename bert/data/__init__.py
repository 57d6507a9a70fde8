"""BERT's data: pre-training text and records, SQuAD, GLUE and generated examples.

Importing this package loads no TensorFlow, and neither does reading a text, JSON or TSV file.
"""

from bert.data.glue.examples import glue_examples, glue_metrics, write_glue_predictions
from bert.data.glue.file import GlueRows, read_glue
from bert.data.glue.tasks import GLUE_TASKS, GlueTask, glue_task
from bert.data.pretraining.corpus import pretraining_text, write_pretraining_records
from bert.data.pretraining.masking import Masking
from bert.data.pretraining.records import pretraining_records
from bert.data.random_examples import generated
from bert.data.shape import Shape
from bert.data.source import Source
from bert.data.squad.decoding import Answer, Decoding, decode_answers, write_answers
from bert.data.squad.file import Question, read_squad
from bert.data.squad.metrics import squad_metrics
from bert.data.squad.windows import SquadWindows
from bert.data.tokenizer import Tokenizer

__all__ = [
    "GLUE_TASKS",
    "Answer",
    "Decoding",
    "GlueRows",
    "GlueTask",
    "Masking",
    "Question",
    "Shape",
    "Source",
    "SquadWindows",
    "Tokenizer",
    "decode_answers",
    "generated",
    "glue_examples",
    "glue_metrics",
    "glue_task",
    "pretraining_records",
    "pretraining_text",
    "read_glue",
    "read_squad",
    "squad_metrics",
    "write_answers",
    "write_glue_predictions",
    "write_pretraining_records",
]
