"""The architecture of a BERT or GroupBERT model."""

import dataclasses
from typing import Any, Mapping, Optional

from pipestages.errors import UserError, suggest

ACTIVATIONS = ("gelu", "relu", "tanh", "swish", "linear")


@dataclasses.dataclass(frozen=True)
class BertConfig:
    """The architecture of a BERT or GroupBERT model. The defaults are BERT-base as Hugging Face computes it.

    Each field is the config key of the same name.

    Attributes:
        vocab_size: Rows of the word table.
        hidden_size: The width of each token's hidden state.
        num_hidden_layers: Encoder layers.
        num_attention_heads: Attention heads in each layer; it must divide `hidden_size`.
        intermediate_size: The inner width of each feed-forward block.
        max_position_embeddings: Rows of the position table, which limit `seq_length`.
        type_vocab_size: Rows of the segment table.
        initializer_range: The standard deviation of new weights.
        hidden_dropout_prob: The dropout rate of the embeddings and of each block's output.
        attention_probs_dropout_prob: The dropout rate of the attention weights.
        glue_dropout_prob: The dropout rate before the GLUE head.
        hidden_act: The activation before the masked-word logits, and by default in the feed-forward blocks.
        feed_forward_act: The feed-forward blocks' activation; unset, `hidden_act` (Graphcore's conventions: `gelu`).
        gelu_approximate: Use the tanh form of GELU (Graphcore's conventions: true).
        layer_norm_eps: What layer norm adds to the variance (Graphcore's conventions: 1e-3).
        attention_mask_value: What is added to the attention scores of padding (Graphcore's conventions: -1000).
        use_qkv_split: Keep three attention kernels in place of a fused one; results are the same.
        use_qkv_bias: Give queries and values a bias; keys never have one (Graphcore's conventions: false).
        use_attention_projection_bias: Give the attention's output projection a bias.
        use_cls_layer: Apply a dense layer, the activation and a norm before the masked-word logits.
        use_prediction_bias: Give the masked-word logits a bias.
        groupbert: Use GroupBERT's layers (arXiv 2106.05822).
        groupbert_conv_kernel_size: The width of GroupBERT's convolution, in tokens.
        groupbert_conv_group_size: Channels in each group of GroupBERT's convolution.
        groupbert_ffn_output_groups: Groups in the output matrix of GroupBERT's feed-forward blocks.
    """

    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    initializer_range: float = 0.02

    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    glue_dropout_prob: float = 0.1

    hidden_act: str = "gelu"
    feed_forward_act: Optional[str] = None
    gelu_approximate: bool = False
    layer_norm_eps: float = 1e-12
    attention_mask_value: float = -10000.0

    use_qkv_split: bool = False
    use_qkv_bias: bool = True
    use_attention_projection_bias: bool = True
    use_cls_layer: bool = True
    use_prediction_bias: bool = True

    groupbert: bool = False
    groupbert_conv_kernel_size: int = 7
    groupbert_conv_group_size: int = 16
    groupbert_ffn_output_groups: int = 4

    def __post_init__(self) -> None:
        self._check_multiple("hidden_size", "num_attention_heads")
        if self.groupbert:
            self._check_multiple("hidden_size", "groupbert_conv_group_size")
            self._check_multiple("hidden_size", "groupbert_ffn_output_groups")
            self._check_multiple("intermediate_size", "groupbert_ffn_output_groups")
        for name in (self.hidden_act, self.feed_forward_act or self.hidden_act):
            if name not in ACTIVATIONS:
                raise UserError(f"The activation {name!r} is none of {ACTIVATIONS}.{suggest(name, ACTIVATIONS)}")

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "BertConfig":
        """The architecture that a run's settings describe.

        Args:
            settings: checked values by their keys' main names. Keys that are no field are left out.
        """
        return from_config(cls, settings)

    def _check_multiple(self, whole: str, part: str) -> None:
        if getattr(self, whole) % getattr(self, part):
            raise UserError(f"{whole} ({getattr(self, whole)}) must be a multiple of {part} ({getattr(self, part)}).")


def from_config(record: Any, settings: Mapping[str, Any]) -> Any:
    """An instance of a dataclass whose fields are named after config keys."""
    return record(**{name: settings[name] for name in record.__dataclass_fields__ if name in settings})
