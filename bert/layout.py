"""`pipeline_stages`: the tokens that name the layers of each stage."""

import collections
import itertools
from typing import List, Optional, Sequence

from pipestages.errors import UserError

TOKENS = ("emb", "pos", "hid", "mlm", "nsp", "loc", "glu", "glu_reg")
Stages = Sequence[Sequence[str]]


def tokens_of(stages: Stages) -> List[str]:
    return [token for stage in stages for token in stage]


def model_tokens(depth: int, head: str, table_blocks: int = 1) -> List[str]:
    """A model's layers in order. `head` is the last one; the word table is looked up in `table_blocks` pieces."""
    vocabulary_logits = ["mlm"] * table_blocks if head == "nsp" else []
    return ["emb"] * table_blocks + ["pos"] + ["hid"] * depth + vocabulary_logits + [head]


def stages_with(counts: Sequence[int], head: str) -> List[List[str]]:
    """Stages with so many encoder layers each. The first has the embeddings too, and the last the heads."""
    stages = [["hid"] * count for count in counts]
    stages[0] = ["emb", "pos"] + stages[0]
    stages[-1] += model_tokens(0, head)[2:]
    return stages


def layer_names(stages: Stages) -> List[List[str]]:
    """The tokens, with a number from 0 on those that occur more than once: hid0, hid1..."""
    totals = collections.Counter(tokens_of(stages))
    numbers = {token: iter(range(total)) for token, total in totals.items() if total > 1}
    return [[f"{token}{next(numbers[token])}" if token in numbers else token for token in stage] for stage in stages]


def check_layout(stages: Stages, devices: Optional[Sequence[int]], depth: int, head: str) -> None:
    """Refuses stages that do not spell out the model, each layer once and in order."""
    tokens = tokens_of(stages)
    if not all(stages):
        raise UserError("pipeline_stages has an empty stage.")
    if tokens.count("hid") != depth:
        raise UserError(
            f"pipeline_stages has {tokens.count('hid')} hid, but num_hidden_layers is {depth}. Change one of them, "
            "or set pipeline_stages and device_mapping to null for an even cut."
        )
    expected = model_tokens(depth, head, max(tokens.count("emb"), 1))
    if tokens != expected:
        raise UserError(
            f"pipeline_stages holds {_describe(tokens)}, but this task needs {_describe(expected)}, in that order."
        )
    if devices is not None and len(devices) != len(stages):
        raise UserError(
            f"device_mapping has {len(devices)} devices, but there are {len(stages)} stages: give one each."
        )


def _describe(tokens: Sequence[str]) -> str:
    runs = [(token, len(list(run))) for token, run in itertools.groupby(tokens)]
    return ", ".join(token if count == 1 else f"{count} x {token}" for token, count in runs)
