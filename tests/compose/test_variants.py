"""The registry, swapped layers, and layers per device."""

import numpy as np
import pytest
from hypothesis import given, strategies

from pipestages import compose
from pipestages.errors import UserError
from pipestages.tfcompat import tf


class Words:
    def __init__(self):
        self.steps = [lambda x: x + "a", lambda x: x + "b"]

    def __call__(self, x):
        return self.steps[1](self.steps[0](x))


@compose.register(Words)
class PipelinedWords(compose.PipelineMixin, Words):
    def parallelize(self):
        self.swap_layer("steps__1", lambda x: x + "B")
        self.set_start_point("steps__1", ipu_id=1)
        return super().parallelize()


def test_a_variant_swaps_layers_only_while_it_is_parallelized():
    plain = Words()
    model = compose.pipelined(plain)
    assert type(model) is PipelinedWords and model("") == "ab"
    assert model.parallelize().parallelize()("") == "aB" and plain("") == "ab"
    with tf.Graph().as_default():
        first, second = model.pipeline_network("x", fields="x").stages(model.pipeline_assignment())
        assert second(*first("")) == "aB"
    assert model.deparallelize() is plain and model("") == "ab" and list(vars(plain)) == ["steps"]
    with pytest.raises(UserError, match=r"Call parallelize\(\) first"):
        model.pipeline_assignment()


def test_a_variant_that_was_made_directly_gives_back_a_plain_model():
    model = PipelinedWords().parallelize()
    plain = model.deparallelize()
    assert type(plain) is Words and plain.steps is model.steps


def test_a_subclass_keeps_its_own_call_and_inherits_the_variant():
    class Twice(Words):
        def __call__(self, x):
            return super().__call__(x) * 2

    assert compose.pipelined(Twice()).parallelize()("") == "aBaB"


def test_a_class_with_the_mixin_and_a_call_of_its_own_gets_its_swaps():
    class Own(PipelinedWords):
        def __call__(self, x):
            return self.steps[1](x)

    model = Own()
    assert (model(""), model.parallelize()("")) == ("b", "B")


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda: compose.register(PipelinedWords), "the plain model's class"),
        (lambda: compose.register(Words)(Words), r"the bases \(PipelineMixin, Words\)"),
        (lambda: compose.register(Words)(type("Late", (Words, compose.PipelineMixin), {})), "the bases"),
        (lambda: compose.register(Words)(type("Other", (PipelinedWords,), {})), "already has .* PipelinedWords"),
        (lambda: compose.pipelined(Words), "takes a model"),
        (lambda: PipelinedWords().swap_layer("steps__0", 3), "something to call"),
        (lambda: PipelinedWords().set_layers_per_ipu("steps__0", [1]), "divides a list"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake()


def per_device(blocks, *arguments):
    names = [f"block{index}" for index in range(blocks)]
    layers = compose.chain(dict.fromkeys(["embed", *names, "head"], abs))
    return compose.Assignment.per_device(layers, names, *arguments)


@pytest.mark.parametrize(
    "counts, sizes, devices",
    [
        ([3, 3, -1, -1], [4, 3, 3, 5], (0, 1, 2, 3)),
        (["3", "3", "-1", "-1"], [4, 3, 3, 5], (0, 1, 2, 3)),
        ([-1], [4, 3, 3, 5], (0, 1, 2, 3)),
        ([0, 13, 0, 0], [1, 13, 1], (0, 1, 3)),
    ],
)
def test_layers_per_device(counts, sizes, devices):
    assignment = per_device(13, counts, 4)
    assert [len(stage) for stage in assignment.stages] == sizes and assignment.devices == devices


@given(strategies.lists(strategies.integers(-1, 4), max_size=5), strategies.integers(1, 20))
def test_the_rest_is_shared_evenly(counts, rest):
    counts = [*counts, -1]
    assignment = per_device(sum(max(count, 0) for count in counts) + rest, counts)
    found = [0] * len(counts)
    for device, stage in zip(assignment.devices, assignment.stages):
        found[device] += sum(name.startswith("block") for name in stage)
    shares = [size for size, count in zip(found, counts) if count == -1]
    assert all(count in (-1, size) for size, count in zip(found, counts))
    assert sum(shares) == rest and max(shares) - min(shares) <= 1


@pytest.mark.parametrize(
    "counts, message",
    [
        ([3, 3, -1], "has 3 entries, but ipus_per_replica is 2"),
        ([3, 2], "places 5 layers, but the model has 6"),
        ([7, -1], "places 7 layers, but the model has 6"),
        ([3, -2], "An entry of layers_per_ipu must be .* not -2"),
        (3, "must be a list"),
    ],
)
def test_counts_that_do_not_fit(counts, message):
    with pytest.raises(UserError, match=message):
        per_device(6, counts, 2)


def test_the_convnext_variant_has_the_outputs_and_gradients_of_the_plain_model():
    from examples import convnext

    draw = np.random.RandomState(0).randn
    with tf.Graph().as_default(), tf.Session() as session:
        plain, x = convnext.ConvNeXt([1, 1], [4, 6]), tf.constant(draw(2, 16, 16, 1), tf.float32)
        model, variables = compose.pipelined(plain).parallelize(), tf.trainable_variables()
        outputs = [model(x), model.deparallelize()(x)]
        assert sum(op.type == "Conv2D" for op in session.graph.get_operations()) == 3 + 7
        values = {variable.initializer.inputs[1]: draw(*variable.shape.as_list()) / 2 for variable in variables}
        session.run([variable.initializer for variable in variables], values)
        folded, expected = session.run([[y, *tf.gradients(tf.reduce_sum(y * y), variables)] for y in outputs])
    for found, reference in zip(folded, expected):
        np.testing.assert_allclose(found, reference, atol=1e-4 * abs(reference).max())
