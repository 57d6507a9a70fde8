"""BERT in PyTorch: fused attention, norms and AdamW, and a sparse gradient for the word lookup."""

from typing import Any, List

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.models import bert_data
from benchmarks.models.bert_data import MASKED, VOCABULARY
from benchmarks.models.torch_layers import Model
from benchmarks.workloads import HEAD_WIDTH, Workload


def _matrix(name: str, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.from_numpy(bert_data.initial(name, shape)))


def _linear(name: str, inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    layer.weight = nn.Parameter(_matrix(name, inputs, outputs).detach().T.contiguous())
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def _norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, eps=1e-12)


class Encoder(nn.Module):
    """If it takes `places`, only those tokens get a result, as in the last layer of the `bert` package."""

    def __init__(self, index: int, width: int, takes_places: bool) -> None:
        super().__init__()
        scope, self.takes_places = f"bert/encoder/layer_{index}", takes_places
        self.qkv = _linear(f"{scope}/attention/self/kernel/qkv_weight", width, 3 * width)
        self.output = _linear(f"{scope}/attention/output/dense/kernel", width, width)
        self.up = _linear(f"{scope}/intermediate/dense/kernel", width, 4 * width)
        self.down = _linear(f"{scope}/output/dense/kernel", 4 * width, width)
        self.norm1, self.norm2 = _norm(width), _norm(width)

    def forward(self, x: Any, mask: Any, *places: Any) -> Any:
        length, width = x.shape[1:]
        if self.takes_places:
            weights, biases = (one.split([width, 2 * width]) for one in (self.qkv.weight, self.qkv.bias))
            rows = places[0].clamp(0, length - 1)  # the peer first finds its shapes on uninitialised memory
            x, others = x.gather(1, rows[..., None].expand(-1, -1, width)), x
            products = list(map(functional.linear, (x, others), weights, biases))
        else:
            products = [self.qkv(x)]
        heads = [
            t.transpose(1, 2)
            for one in products
            for t in one.unflatten(2, (-1, width // HEAD_WIDTH, HEAD_WIDTH)).unbind(2)
        ]
        attended = functional.scaled_dot_product_attention(*heads, attn_mask=mask[:, None, None].bool())
        x = self.norm1(x + self.output(attended.transpose(1, 2).reshape(x.shape)))
        x = self.norm2(x + self.down(functional.gelu(self.up(x))))
        return x if self.takes_places else (x, mask, *places)


class Embeddings(nn.Module):
    sparse_lookup = True

    def __init__(self, width: int) -> None:
        super().__init__()
        self.words = _matrix("bert/embeddings/word_embeddings", VOCABULARY, width)
        self.positions = _matrix("bert/embeddings/position_embeddings", bert_data.POSITIONS, width)
        self.segments = _matrix("bert/embeddings/token_type_embeddings", 2, width)
        self.norm = _norm(width)

    def forward(self, ids: Any, segments: Any, *others: Any) -> Any:
        x = functional.embedding(ids, self.words, sparse=self.sparse_lookup) + self.positions[: ids.shape[1]]
        return (self.norm(x + functional.embedding(segments, self.segments)), *others)


class PretrainingHead(nn.Module):
    def __init__(self, words: nn.Parameter, width: int) -> None:
        super().__init__()
        self.words = words
        self.transform, self.norm = _linear("cls/predictions/transform/dense/kernel", width, width), _norm(width)
        self.pooler = _linear("bert/pooler/dense/kernel", width, width)
        self.next_sentence = _matrix("cls/seq_relationship/output_weights", 2, width)
        self.word_bias, self.next_bias = nn.Parameter(torch.zeros(VOCABULARY)), nn.Parameter(torch.zeros(2))

    def forward(self, x: Any) -> Any:
        masked = self.norm(functional.gelu(self.transform(x[:, 1:].flatten(0, 1))))
        sentences = functional.linear(torch.tanh(self.pooler(x[:, 0])), self.next_sentence, self.next_bias)
        return functional.linear(masked, self.words, self.word_bias), sentences


class SpanHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = _matrix("cls/squad/output_weights", 2, width), nn.Parameter(torch.zeros(2))

    def forward(self, x: Any, mask: Any) -> Any:
        return functional.linear(x, self.weight, self.bias)


def _pretraining_loss(logits: Any, target: Any) -> Any:
    ids, label = target.split([MASKED, 1], 1)
    return functional.cross_entropy(logits[0], ids.flatten()) + functional.cross_entropy(logits[1], label.flatten())


def _adamw(parameters: List[nn.Parameter]) -> Any:
    groups = [{"params": [p for p in parameters if p.ndim == 2], "weight_decay": bert_data.WEIGHT_DECAY}]
    groups.append({"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0})
    return torch.optim.AdamW(groups, bert_data.LEARNING_RATE, eps=bert_data.EPSILON, fused=True)


def model(workload: Workload) -> Model:
    width, count = workload.width, workload.layers - 2
    data, embeddings = bert_data.data(workload), Embeddings(width)
    encoders = [Encoder(index, width, workload.trains and index == count - 1) for index in range(count)]
    inputs = [data[name] for name in bert_data.INPUTS]
    target = np.concatenate([data["masked_lm_ids"], data["next_sentence_labels"]], 2)
    if not workload.trains:
        layers = [embeddings, *encoders, SpanHead(width)]
        return Model(layers, lambda logits, _: logits[..., 0].square().mean(), _adamw, inputs, target)
    inputs.append(np.pad(data["masked_lm_positions"], [(0, 0), (0, 0), (1, 0)]))  # [CLS] comes first
    layers = [embeddings, *encoders, PretrainingHead(embeddings.words, width)]
    return Model(layers, _pretraining_loss, _adamw, inputs, target, embeddings.words)
