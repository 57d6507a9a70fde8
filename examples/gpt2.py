"""Fine-tune distilgpt2 on a text file, in two pipeline stages. With --plain, Keras trains alone, to the same losses.

pip install keras-hub==0.32.0 "keras<3.16" huggingface_hub safetensors    # this keras-hub fails on later Keras
python examples/gpt2.py FILE [--plain]
"""

import argparse
from pathlib import Path
from typing import List

from pipestages.compose.keras import PipelinedModel  # before Keras, so that it can switch on the fast CPU kernels

# isort: split
import keras
import keras_hub

BATCH, MICRO_BATCHES, TOKENS = 16, 8, 64


def pretrained(preset: str) -> keras.Model:
    """Without dropout: a pipeline draws other masks than Keras does, so the two curves could not be compared."""
    loaded = keras_hub.models.GPT2CausalLM.from_preset(preset)
    backbone = keras_hub.models.GPT2Backbone.from_config({**loaded.backbone.get_config(), "dropout": 0.0})
    backbone.set_weights(loaded.backbone.get_weights())
    loaded.preprocessor.sequence_length = TOKENS
    return keras_hub.models.GPT2CausalLM(backbone, loaded.preprocessor)


def fine_tune(model: keras.Model, lines: List[str], pipelined: bool) -> List[float]:
    """One pass over the lines, each padded to the same length. Returns the loss after each step."""
    losses: List[float] = []
    record = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: losses.append(float(logs["loss"])))
    batch_size = BATCH
    if pipelined:
        model = PipelinedModel(model, cuts=[f"backbone/transformer_layer_{model.backbone.num_layers - 1}"])
        model.set_pipelining_options(gradient_accumulation_steps_per_replica=MICRO_BATCHES)
        batch_size //= MICRO_BATCHES
    model.compile(keras.optimizers.AdamW(5e-5), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(lines, batch_size=batch_size, callbacks=[record], verbose=0)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="UTF-8 text, with a sentence or a paragraph on each line")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--plain", action="store_true", help="train without a pipeline")
    arguments = parser.parse_args()
    lines = [line for line in arguments.file.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    model = pretrained("hf://distilbert/distilgpt2")
    for step, loss in enumerate(fine_tune(model, lines[: arguments.steps * BATCH], not arguments.plain), 1):
        print(f"step {step}: mean loss so far {loss:.6f}")


if __name__ == "__main__":
    main()
