"""SQuAD's exact match and F1."""

import re
import string
from collections import Counter
from typing import Dict, List, Mapping, Sequence, Tuple

import numpy as np

from bert.data.squad.decoding import Answer
from bert.data.squad.file import Question

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(a|an|the)\b")


def squad_metrics(questions: Sequence[Question], answers: Mapping[str, Answer]) -> Dict[str, float]:
    """`exact_match` and `f1` in percent, over the questions whose answers the file gives; empty if it gives none.

    Where some are unanswerable, both are also given for each kind, as `has_answer_f1`, `no_answer_f1` and so on.

    Args:
        questions: the questions, from `read_squad`.
        answers: the model's answers by id, from `decode_answers`.
    """
    groups: Dict[str, List[Tuple[float, float]]] = {"": [], "has_answer_": [], "no_answer_": []}
    for question in questions:
        if question.references is not None:
            scores = _scores(answers[question.id].text, question.references)
            groups[""].append(scores)
            groups["has_answer_" if question.references else "no_answer_"].append(scores)
    if not groups["no_answer_"]:
        del groups["has_answer_"]
    return {
        prefix + name: 100 * float(np.mean(column))
        for prefix, rows in groups.items()
        for name, column in zip(("exact_match", "f1"), zip(*rows))
    }


def _scores(answer: str, references: Sequence[str]) -> Tuple[float, float]:
    words = _words(answer)
    truths = [truth for truth in map(_words, references) if truth] or [[]]
    return float(words in truths), max(_f1(words, truth) for truth in truths)


def _words(text: str) -> List[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(words: List[str], truth: List[str]) -> float:
    if not words or not truth:
        return float(words == truth)
    return 2 * sum((Counter(words) & Counter(truth)).values()) / (len(words) + len(truth))
