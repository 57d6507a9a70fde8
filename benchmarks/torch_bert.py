"""BERT-mini pre-training in PyTorch: fused attention, norms and AdamW, and a sparse gradient for the word lookup."""

from typing import Any, Tuple

import numpy as np
import torch
from torch import distributed, nn
from torch.nn import functional

from benchmarks import bert_mini
from benchmarks.bert_mini import FIRST_STAGE_LAYERS, MASKED, VOCABULARY
from benchmarks.torch_layers import Part
from benchmarks.workloads import HEADS, TOKENS, WIDTH, Workload


def _matrix(name: str, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.from_numpy(bert_mini.initial(name, shape)))


def _linear(name: str, inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias)
    layer.weight = nn.Parameter(_matrix(name, inputs, outputs).detach().T.contiguous())
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def _norm() -> nn.LayerNorm:
    return nn.LayerNorm(WIDTH, eps=1e-12)


class Layer(nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        scope = f"bert/encoder/layer_{index}"
        self.qkv = _linear(f"{scope}/attention/self/kernel/qkv_weight", WIDTH, 3 * WIDTH)
        self.output = _linear(f"{scope}/attention/output/dense/kernel", WIDTH, WIDTH)
        self.up = _linear(f"{scope}/intermediate/dense/kernel", WIDTH, 4 * WIDTH)
        self.down = _linear(f"{scope}/output/dense/kernel", 4 * WIDTH, WIDTH)
        self.norm1, self.norm2 = _norm(), _norm()

    def forward(self, x: Any, mask: Any) -> Any:
        heads = [t.transpose(1, 2) for t in self.qkv(x).view(-1, TOKENS, 3, HEADS, WIDTH // HEADS).unbind(2)]
        attended = functional.scaled_dot_product_attention(*heads, attn_mask=mask[:, None, None].bool())
        x = self.norm1(x + self.output(attended.transpose(1, 2).reshape(x.shape)))
        return self.norm2(x + self.down(functional.gelu(self.up(x))))


class First(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = _matrix("bert/embeddings/word_embeddings", VOCABULARY, WIDTH)
        self.positions = _matrix("bert/embeddings/position_embeddings", bert_mini.POSITIONS, WIDTH)
        self.segments = _matrix("bert/embeddings/token_type_embeddings", 2, WIDTH)
        self.norm, self.layers = _norm(), nn.ModuleList(Layer(index) for index in range(FIRST_STAGE_LAYERS))

    def forward(self, ids: Any, segments: Any, mask: Any) -> Tuple[Any, Any]:
        x = functional.embedding(ids, self.words, sparse=True) + self.positions[:TOKENS]
        x = self.norm(x + functional.embedding(segments, self.segments))
        for layer in self.layers:
            x = layer(x, mask)
        return x, mask


class Last(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(index) for index in range(FIRST_STAGE_LAYERS, layers))
        self.words = _matrix("bert/embeddings/word_embeddings", VOCABULARY, WIDTH)
        self.transform, self.norm = _linear("cls/predictions/transform/dense/kernel", WIDTH, WIDTH), _norm()
        self.pooler = _linear("bert/pooler/dense/kernel", WIDTH, WIDTH)
        self.next_sentence = _matrix("cls/seq_relationship/output_weights", 2, WIDTH)
        self.word_bias, self.next_bias = nn.Parameter(torch.zeros(VOCABULARY)), nn.Parameter(torch.zeros(2))

    def forward(self, x: Any, mask: Any) -> Any:
        for layer in self.layers:
            x = layer(x, mask)
        return x

    def loss(self, x: Any, target: Any) -> Any:
        positions, ids, label = target.split([MASKED, MASKED, 1], 1)
        masked = x.gather(1, positions[..., None].expand(-1, -1, WIDTH)).flatten(0, 1)
        words = functional.linear(self.norm(functional.gelu(self.transform(masked))), self.words, self.word_bias)
        sentences = functional.linear(torch.tanh(self.pooler(x[:, 0])), self.next_sentence, self.next_bias)
        return functional.cross_entropy(words, ids.flatten()) + functional.cross_entropy(sentences, label.flatten())


def part(workload: Workload, rank: int) -> Part:
    module = Last(workload.layers) if rank else First()
    matrices = [p for p in module.parameters() if p.ndim == 2]
    groups = [{"params": matrices}, {"params": [p for p in module.parameters() if p.ndim == 1], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(
        groups, bert_mini.LEARNING_RATE, eps=bert_mini.EPSILON, weight_decay=bert_mini.WEIGHT_DECAY, fused=True
    )

    def update() -> None:
        # The table is on both ranks, which add their gradients once per step.
        module.words.grad = module.words.grad.to_dense()
        distributed.all_reduce(module.words.grad)
        optimizer.step()

    data = bert_mini.data(workload)
    target = np.concatenate(
        [data[name] for name in ("masked_lm_positions", "masked_lm_ids", "next_sentence_labels")], 2
    )
    inputs = [data[name] for name in ("input_ids", "segment_ids", "input_mask")]
    return Part(module, getattr(module, "loss", functional.cross_entropy), update, inputs, target)
