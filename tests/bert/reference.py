"""BERT and GroupBERT for one example in NumPy, written for reading and sharing no code with the model."""

import math

import numpy as np

from bert.weights.names import from_tensorflow


class Reference:
    def __init__(self, config, weights):
        self.config = config
        self.weights = {name: value.astype(np.float64) for name, value in from_tensorflow(weights).items()}

    def dense(self, x, scope):
        return x @ self.weights[scope + "/kernel"] + self.weights.get(scope + "/bias", 0)

    def norm(self, x, scope):
        normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + self.config["layer_norm_eps"])
        return normal * self.weights[scope + "/LayerNorm/gamma"] + self.weights[scope + "/LayerNorm/beta"]

    def gelu(self, x):
        if self.config["gelu_approximate"]:
            return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))

    def attention(self, x, scope):
        parts = (self.dense(x, f"{scope}/self/{name}") for name in ("query", "key", "value"))
        heads = zip(*(np.split(part, self.config["num_attention_heads"], axis=1) for part in parts))
        contexts = [softmax(query @ key.T / math.sqrt(key.shape[1])) @ value for query, key, value in heads]
        return self.dense(np.hstack(contexts), scope + "/output/dense")

    def bert_layer(self, x, scope):
        x = self.norm(x + self.attention(x, scope + "/attention"), scope + "/attention/output")
        wide = self.gelu(self.dense(x, scope + "/intermediate/dense"))
        return self.norm(x + self.dense(wide, scope + "/output/dense"), scope + "/output")

    def convolution(self, x, scope):
        x = self.dense(x, scope + "/pre/glu/values/dense") * sigmoid(self.dense(x, scope + "/pre/glu/gates/dense"))
        kernel = self.weights[scope + "/dwconv/weight"]
        taps, size, width = kernel.shape
        y = np.zeros_like(x)
        for place, tap, channel in np.ndindex(len(x), taps, width):
            source, first = place + tap - (taps - 1) // 2, channel // size * size
            if 0 <= source < len(x):
                y[place, channel] += x[source, first : first + size] @ kernel[tap, :, channel]
        y = self.norm(y, scope + "/dwconv")
        return self.dense(y * sigmoid(y), scope + "/post/dense")

    def feed_forward(self, x, scope):
        groups = self.config["groupbert_ffn_output_groups"]
        wide = np.split(self.gelu(self.dense(x, scope + "/intermediate/dense")), groups, axis=1)
        kernels = np.split(self.weights[scope + "/output/dense/kernel"], groups, axis=1)
        y = np.hstack([a @ b for a, b in zip(wide, kernels)]) + self.weights[scope + "/output/dense/bias"]
        return self.dense(y, scope + "/output/mixer/dense") if groups > 1 else y

    def groupbert_layer(self, x, scope):
        for name in ("convolution", "feed_forward_1", "attention", "feed_forward_2"):
            x = x + getattr(self, name.rstrip("_12"))(self.norm(x, f"{scope}/{name}/prenorm"), f"{scope}/{name}")
        return x

    def encode(self, example):
        """Sees only the real tokens, so padding cannot matter."""
        length = example["input_mask"].sum()
        ids = {"word": example["input_ids"], "position": np.arange(length), "token_type": example["segment_ids"]}
        x = sum(self.weights[f"bert/embeddings/{kind}_embeddings"][rows[:length]] for kind, rows in ids.items())
        x = self.norm(x, "bert/embeddings")
        for index in range(self.config["num_hidden_layers"]):
            x = (self.groupbert_layer if self.config["groupbert"] else self.bert_layer)(
                x, f"bert/encoder/layer_{index}"
            )
        return self.norm(x, "bert/encoder") if self.config["groupbert"] else x

    def logits(self, x, prefix=""):
        return x @ self.weights[prefix + "output_weights"].T + self.weights[prefix + "output_bias"]

    def pooled(self, x):
        return np.tanh(self.dense(x[0], "bert/pooler/dense"))

    def pretraining_losses(self, example):
        x = self.encode(example)
        masked = x[example["masked_lm_positions"]]
        if self.config["use_cls_layer"]:
            scope = "cls/predictions/transform"
            masked = self.norm(self.gelu(self.dense(masked, scope + "/dense")), scope)
        words = masked @ self.weights["bert/embeddings/word_embeddings"].T
        words = softmax(words + self.weights.get("cls/predictions/output_bias", 0))
        chances = words[np.arange(len(words)), example["masked_lm_ids"]]
        follows = softmax(self.logits(self.pooled(x), "cls/seq_relationship/"))
        return -np.log(chances) @ example["masked_lm_weights"], -np.log(follows[example["next_sentence_labels"][0]])


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def rows_of(batch):
    return [{name: column[row] for name, column in batch.items()} for row in range(len(batch["input_ids"]))]
