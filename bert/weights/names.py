"""The three published layouts of BERT's weights. Google's is the one in the middle.

Our variables have Google's names, but for a fused attention kernel, which has Graphcore's.
"""

import re
from typing import Dict, Mapping, Tuple

import numpy as np

from pipestages.errors import UserError

Tensors = Dict[str, np.ndarray]

WORD_TABLE = "bert/embeddings/word_embeddings"
POSITION_TABLE = "bert/embeddings/position_embeddings"
WORD_BIAS = "cls/predictions/output_bias"
FUSED_KERNEL = "kernel/qkv_weight"
PROJECTIONS = ("query", "key", "value")

# Hugging Face's names for the tensors that follow no rule. None of them is transposed.
_IRREGULAR = {
    WORD_TABLE: "bert.embeddings.word_embeddings.weight",
    POSITION_TABLE: "bert.embeddings.position_embeddings.weight",
    "bert/embeddings/token_type_embeddings": "bert.embeddings.token_type_embeddings.weight",
    WORD_BIAS: "cls.predictions.bias",
    "cls/seq_relationship/output_weights": "cls.seq_relationship.weight",
    "cls/seq_relationship/output_bias": "cls.seq_relationship.bias",
    "cls/squad/output_weights": "qa_outputs.weight",
    "cls/squad/output_bias": "qa_outputs.bias",
    "output_weights": "classifier.weight",
    "output_bias": "classifier.bias",
}
_TIED = {"cls/predictions/decoder/kernel": WORD_TABLE, "cls/predictions/decoder/bias": WORD_BIAS}

_GRAPHCORE_RENAMES = (
    (r"/attention/projection/", "/attention/output/"),
    (r"^glue_loss/pooler/", "bert/pooler/"),
    (r"^glue_loss/", ""),
    (r"^(bert/)?LayerNorm/", "bert/encoder/LayerNorm/"),
)


def from_hugging_face(tensors: Mapping[str, np.ndarray]) -> Tensors:
    google = dict(_google_entry(name, tensor) for name, tensor in tensors.items() if not name.endswith(".position_ids"))
    for copy, original in _TIED.items():  # An output layer that is not tied stays, to be refused.
        if copy in google and np.array_equal(google[copy].T, google.setdefault(original, google[copy].T)):
            del google[copy]
    return google


def to_hugging_face(tensors: Mapping[str, np.ndarray]) -> Tensors:
    return dict(_hugging_face_entry(name, tensor) for name, tensor in tensors.items())


def from_tensorflow(tensors: Mapping[str, np.ndarray]) -> Tensors:
    """Google's layout of a checkpoint of Google's, Graphcore's or ours."""
    google = {}
    # A fine-tuned pooler comes last, and so replaces a pre-trained one that was saved beside it.
    for name in sorted(tensors, key=lambda name: name.startswith("glue_loss/")):
        renamed = name
        for pattern, replacement in _GRAPHCORE_RENAMES:
            renamed = re.sub(pattern, replacement, renamed)
        google.update(_unfused(renamed, tensors[name]))
    return _with_whole_table(google)


def is_graphcore(tensors: Mapping[str, np.ndarray]) -> bool:
    return any("/attention/projection/" in name for name in tensors)


def fuse_kernels(tensors: Mapping[str, np.ndarray]) -> Tensors:
    """Joins each layer's query, key and value kernels into one."""
    fused = dict(tensors)
    for scope in [name[: -len("query/kernel")] for name in tensors if name.endswith("/query/kernel")]:
        names = [f"{scope}{projection}/kernel" for projection in PROJECTIONS]
        if all(name in fused for name in names):
            fused[scope + FUSED_KERNEL] = np.concatenate([fused.pop(name) for name in names], axis=1)
    return fused


def _google_entry(name: str, tensor: np.ndarray) -> Tuple[str, np.ndarray]:
    name = re.sub(r"^(?=(embeddings|encoder|pooler)\.)", "bert.", name)
    for google_name, irregular in _IRREGULAR.items():
        if name == irregular:
            return google_name, tensor
    scope, _, leaf = re.sub(r"\.layer\.(\d+)", r".layer_\1", name).replace(".", "/").rpartition("/")
    if scope.endswith("LayerNorm"):
        leaf = {"weight": "gamma", "bias": "beta"}.get(leaf, leaf)
    return (f"{scope}/kernel", tensor.T) if leaf == "weight" else (f"{scope}/{leaf}", tensor)


def _hugging_face_entry(name: str, tensor: np.ndarray) -> Tuple[str, np.ndarray]:
    if name in _IRREGULAR:
        return _IRREGULAR[name], tensor
    scope, _, leaf = re.sub(r"/layer_(\d+)", r"/layer/\1", name).replace("/", ".").rpartition(".")
    renamed = {"kernel": "weight", "gamma": "weight", "beta": "bias"}.get(leaf, leaf)
    return f"{scope}.{renamed}", tensor.T if leaf == "kernel" else tensor


def _unfused(name: str, tensor: np.ndarray) -> Tensors:
    for fused, leaf in ((FUSED_KERNEL, "kernel"), ("qkv_bias", "bias")):
        if name.endswith("/" + fused):
            if not tensor.ndim or tensor.shape[-1] % 3:
                raise UserError(f"{name} has the shape {tensor.shape}, which does not split into query, key and value.")
            thirds = zip(PROJECTIONS, np.split(tensor, 3, axis=-1))
            return {f"{name[: -len(fused)]}{projection}/{leaf}": third for projection, third in thirds}
    return {name: tensor}


def _with_whole_table(tensors: Tensors) -> Tensors:
    matches = [re.fullmatch(r"bert/embeddings/s(\d+)/word_embeddings", name) for name in tensors]
    blocks = {int(match.group(1)): tensors.pop(match.string) for match in matches if match}
    if blocks:
        numbers = sorted(blocks)
        if numbers != list(range(len(numbers))):
            raise UserError(f"The checkpoint's word table has the blocks {numbers}, so one is missing.")
        tensors[WORD_TABLE] = np.concatenate([blocks[number] for number in numbers])
    return tensors
