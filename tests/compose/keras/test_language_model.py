"""The example and the README's first lines, on a small GPT-2 with random weights. `scripts/test-hub` runs these."""

import pytest

from tests.compose.keras.helpers import assert_close, assert_same_weights
from tests.test_docs import ROOT, examples

keras_hub = pytest.importorskip("keras_hub")
LINES = ["".join("abc"[(line + place) ** 2 % 3] for place in range(1 + line * 5 % 9)) for line in range(37)]


def small_gpt2(weights=None):
    vocabulary = {token: number for number, token in enumerate(["<|endoftext|>", "a", "b", "c", "ab"])}
    tokenizer = keras_hub.models.GPT2Tokenizer(vocabulary, ["a b"])
    backbone = keras_hub.models.GPT2Backbone(len(vocabulary), 6, 1, 4, 4, dropout=0.0, max_sequence_length=12)
    backbone.set_weights(weights or backbone.get_weights())
    return keras_hub.models.GPT2CausalLM(backbone, keras_hub.models.GPT2CausalLMPreprocessor(tokenizer, 12))


def test_the_example_has_the_losses_of_plain_keras():
    from examples import gpt2

    plain = small_gpt2()
    model = small_gpt2(plain.get_weights())
    losses = gpt2.fine_tune(model, LINES, pipelined=True)
    assert len(losses) == 3
    assert_close(losses, gpt2.fine_tune(plain, LINES, pipelined=False))
    assert_same_weights(model, plain)


def test_the_readme_trains(monkeypatch):
    monkeypatch.setattr(keras_hub.models.GPT2CausalLM, "from_preset", lambda _: small_gpt2())
    names = {"keras_hub": keras_hub, "lines": LINES[:32]}
    exec(examples(ROOT / "README.md", "py")[0], names)
    assert int(names["model"].optimizer.iterations) == 2
