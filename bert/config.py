"""The architecture of a BERT or GroupBERT model."""

import dataclasses
from typing import Any, Mapping, Optional

from pipestages.errors import UserError, suggest

ACTIVATIONS = ("gelu", "relu", "tanh", "swish", "linear")


@dataclasses.dataclass(frozen=True)
class BertConfig:
    """Each field is the config key of the same name. The defaults are BERT-base as Hugging Face computes it."""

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
    feed_forward_act: Optional[str] = None  # None follows hidden_act.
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
        """Picks the architecture out of a whole run's settings."""
        return cls(**{field.name: settings[field.name] for field in dataclasses.fields(cls) if field.name in settings})

    def _check_multiple(self, whole: str, part: str) -> None:
        if getattr(self, whole) % getattr(self, part):
            raise UserError(f"{whole} ({getattr(self, whole)}) must be a multiple of {part} ({getattr(self, part)}).")
