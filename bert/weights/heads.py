"""What a Hugging Face model's config says about its heads."""

from typing import Any, List, Mapping

from bert.data import glue_task
from bert.keys import GLUE, PRETRAINING
from bert.weights.description import refuse_mismatches
from bert.weights.names import Tensors
from pipestages.base.notices import report_once
from pipestages.run import Config
from pipestages.run.storage import hub

_CLASSIFIER = ("output_weights", "output_bias")
_OTHER_CLASSIFIERS = ("ForTokenClassification", "ForMultipleChoice")  # Their tensors have the same names.


def fit_heads(weights: Tensors, theirs: Mapping[str, Any], config: Config) -> Tensors:
    """`weights` with a classifier that means what the task's does. Refuses a head that would be misread."""
    if config["task"] == PRETRAINING and theirs.get("tie_word_embeddings") is False:
        refuse_mismatches(config, ["its tie_word_embeddings is false, and here the output layer is the word table"])
    if config["task"] != GLUE or _CLASSIFIER[0] not in weights:
        return weights
    if any(str(name).endswith(_OTHER_CLASSIFIERS) for name in theirs.get("architectures") or ()):
        return {f"other_task/{name}" if name in _CLASSIFIER else name: tensor for name, tensor in weights.items()}
    count = len(weights[_CLASSIFIER[0]])
    problem = "regression" if count == 1 else "single_label_classification"
    if theirs.get("problem_type") not in (None, problem):
        refuse_mismatches(config, [f"its problem_type is {theirs['problem_type']}, and here it would be {problem}"])
    order = _label_order(hub.label_names(theirs, count) or [], count, config)
    return {name: tensor[order] if name in _CLASSIFIER else tensor for name, tensor in weights.items()}


def _label_order(names: List[str], count: int, config: Config) -> List[int]:
    """For each of the task's labels, its place among the model's logits."""
    task = glue_task(config["task_name"]) if config["task_name"] else None
    if task is None or len(task.labels) != count:
        return list(range(count))
    classes = [task.class_of(name) for name in names]
    if set(classes) == set(range(count)):
        return [classes.index(number) for number in range(count)]
    if not task.labels[0].isdigit():
        report_once(
            f"The id2label of {config['init_checkpoint']} does not name the labels of {task.name}, so its logits are "
            f"taken as {', '.join(task.labels)}, in this order."
        )
    return list(range(count))
