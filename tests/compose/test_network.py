import functools
import itertools
from types import SimpleNamespace

import pytest

from pipestages import compose
from pipestages.compose import Assignment, Layer, Network
from pipestages.errors import UserError
from pipestages.tfcompat import is_tensor, tf


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


def embed(ids):
    table = tf.get_variable("table", [5, 4])
    hidden = tf.gather(table, ids)
    return {"hidden": hidden, "table": table, "skip": {"pair": (hidden, -hidden), "width": 4}, "unused": hidden}


def block(hidden, mask=None, absent=2.0, *, name):
    return {"hidden": tf.matmul(hidden, tf.get_variable(name, [4, 4])) * mask * absent}


def project(hidden, table, skip):
    return {"logits": tf.matmul(hidden + skip["pair"][1] / skip["width"], table, transpose_b=True)}


def loss(logits, labels):
    return {"loss": tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)}


LAYERS = [
    Layer("embed", embed),
    Layer("a", functools.partial(block, name="a")),
    Layer("b", functools.partial(block, name="b")),
    Layer("project", project),
]
NETWORK = Network(LAYERS, ["loss", "rate"], head=loss, inputs=["rate"])


def element():
    return {"ids": tf.constant([1, 2]), "mask": tf.ones([2, 1]), "labels": tf.constant([0, 3]), "name": tf.zeros([])}


def call(stages, *arguments, **fields):
    for stage in stages[:-1]:
        arguments, fields = stage(*arguments, **fields), {}
        assert isinstance(arguments, tuple) and all(is_tensor(argument) for argument in arguments)
    return stages[-1](*arguments, **fields)


def test_every_cut_builds_the_very_graph_that_the_unpipelined_network_builds():
    def build(stages):
        with tf.Graph().as_default() as graph:
            names = [output.name for output in call(stages, tf.constant(0.1), **element())]
        return names, graph.as_graph_def()

    for count in range(4):
        for splits in itertools.combinations(["a", "b", "project"], count):
            assert build(NETWORK.stages(Assignment.split_before(LAYERS, splits))) == build([NETWORK])


def test_a_stage_hands_on_only_what_is_still_needed():
    call(NETWORK.stages(Assignment.one_per_stage(LAYERS, [0, 1, 1, 0])), tf.constant(0.1), **element())
    rows = compose.allocation()
    riders = {"hidden", "labels", "rate", "skip"}
    assert [set(row.sends) for row in rows] == [riders | {"mask"}, riders | {"mask"}, riders, {"loss", "rate"}]
    assert [(row.device, row.variables, row.parameters) for row in rows] == [
        (0, ("table",), 20),
        (1, ("a",), 16),
        (1, ("b",), 16),
        (0, (), 0),
    ]
    assert rows[0].sends["skip"] == "float32[2,4], float32[2,4]"
    assert compose.allocation(tf.Graph()) == []


def test_a_stage_uses_the_tensors_that_it_is_given_and_no_earlier_ones():
    first, last = NETWORK.stages(Assignment.split_before(LAYERS, ["b"]))
    sent = first(tf.constant(0.1), **element())
    received = [tf.placeholder(tensor.dtype, tensor.shape) for tensor in sent]
    consumers = [len(tensor.consumers()) for tensor in sent]
    last(*received)
    assert [len(tensor.consumers()) for tensor in sent] == consumers


def test_a_value_that_is_replaced_before_it_is_read_stays_behind():
    layers = [Layer("a", tf.abs, "x", "y"), Layer("b", lambda x: (x, x), writes=["y", "z"])]
    first, _ = Network(layers, ["y", "z"], fields="x").stages(Assignment.one_per_stage(layers))
    assert len(first(tf.constant(1.0))) == 1


def test_one_chain_serves_every_mode_and_outputs_keep_their_structure():
    layers = compose.chain([lambda x: x + 1, lambda x: x * 3])
    cut = Assignment.one_per_stage(layers)
    one = tf.constant(1.0)
    error = Network(layers, ["error"], lambda x, label: {"error": x - label}, fields=["x", "label"])
    found = [
        call(error.stages(cut), one, one),
        call(Network(layers, "x", fields="x").stages(cut), one),
        call(Network(layers, {"logits": "x"}).stages(cut), x=one),
    ]
    with tf.Session() as session:
        assert session.run(found) == [(5,), 6, {"logits": 6}]


@pytest.mark.parametrize("splits", [[], ["b"]])
def test_a_missing_name_lists_what_is_available_whatever_the_cut(splits):
    layers = [Layer("a", lambda ids: {"hidden": ids}), Layer("b", lambda hiden: {})]
    with pytest.raises(UserError, match="Layer 'b' needs 'hiden'.*Did you mean 'hidden'.*: hidden, ids[.]"):
        call(Network(layers, []).stages(Assignment.split_before(layers, splits)), ids=tf.constant(1))


def run_one(function, *arguments, outputs="y", inputs=(), **settings):
    layers = [Layer("a", function, **settings), Layer("b", lambda y: {})]
    stages = Network(layers, outputs, inputs=inputs).stages(Assignment.one_per_stage(layers))
    call(stages, *arguments, x=tf.constant(1.0))


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: run_one(lambda x: x), "Layer 'a' returned .*Tensor. Return a dict"),
        (lambda: run_one(lambda x: None, writes="y"), "should return y, but returned NoneType"),
        (lambda: run_one(lambda x: (x, x, x), writes=["y", "z"]), "should return y, z, but returned 3 values"),
        (lambda: run_one(lambda x: {"y": x}, outputs="z"), "outputs include 'z', which nothing provides"),
        (lambda: run_one(lambda x: {"y": SimpleNamespace(x=x)}), "'y' cannot leave stage 0.*SimpleNamespace"),
        (lambda: run_one(lambda **values: values), r"parameter `\*\*values`"),
        (lambda: run_one(lambda x: {}, 0.1), "got 1 values by position, but the network names 0"),
        (lambda: run_one(lambda x: {}, 0.1, inputs="x"), "'x' occurs 2 times"),
        (lambda: Network([abs], "x"), "made of layers"),
        (lambda: Network(LAYERS + LAYERS, "x"), "'embed' occurs 2 times"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(UserError, match=message):
        make()
