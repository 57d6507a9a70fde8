"""Models cut by path, against a plain loop over the uncut model."""

import collections

import numpy as np
import pytest

import pipestages as ps
from pipestages import compose
from pipestages.errors import UserError
from pipestages.tfcompat import tf
from tests.graphcore.conftest import install  # noqa: F401

COUNT, STEPS = 3, 2
X, Y = np.random.RandomState(0).randn(2, COUNT * STEPS, 2, 4).astype("float32")
POINTS = [("encoder.blocks__0.output", 1), ("encoder.blocks[1].attention", 2), ("encoder.blocks.2", 0)]


class Dense:
    def __init__(self, name):
        self.name = name

    def __call__(self, x):
        values = np.random.RandomState(sum(map(ord, self.name))).randn(4, 4).astype("float32") / 2
        self.kernel = tf.get_variable(self.name, initializer=values, use_resource=True)
        return tf.tanh(x @ self.kernel)


class Block:
    def __init__(self, name):
        self.name, self.attention, self.output = name, Dense("attention"), Dense("output")

    def __call__(self, x, gate):
        with tf.variable_scope(self.name):
            branch = tf.sigmoid(x) * gate
            mean = tf.get_variable("mean", initializer=0.0, trainable=False, use_resource=True)
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, mean.assign(0.5 * mean + tf.reduce_mean(x)))
            return x + self.output(self.attention(x) + x) * branch


class Encoder:
    def __init__(self):
        self.blocks = [Block(f"block{index}") for index in range(3)]

    def __call__(self, x):
        gate = tf.cos(x)
        for block in self.blocks:
            assert isinstance(block, Block)
            x = block(x, gate)
        return x


class Model:
    def __init__(self):
        self.embed, self.encoder, self.unused = Dense("embed"), Encoder(), Dense("unused")
        self.heads = {"main": (Dense("head"),)}

    def __call__(self, x, scale=1.0):
        embedded = self.embed(x)
        return self.heads["main"][0](self.encoder(embedded) + embedded) @ self.embed.kernel * scale


def head(x, y):
    return {"loss": tf.reduce_mean(tf.square(x - y))}


def state(session):
    return session.run({variable.op.name: variable for variable in tf.global_variables()})


def plain_loop(make, optimizer, **keywords):
    with tf.Graph().as_default():
        x, y = tf.placeholder(tf.float32, [2, 4]), tf.placeholder(tf.float32, [2, 4])
        loss, variables = head(make()(x, **keywords), y)["loss"], tf.trainable_variables()
        fetches = tf.gradients(loss, variables), tf.get_collection(tf.GraphKeys.UPDATE_OPS)
        totals = [tf.placeholder(tf.float32, variable.shape) for variable in variables]
        update = optimizer().apply_gradients(zip(totals, variables))
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            for step in np.arange(len(X)).reshape(STEPS, COUNT):
                gradients = [session.run(fetches, {x: X[index], y: Y[index]})[0] for index in step]
                session.run(update, dict(zip(totals, map(sum, zip(*gradients)))))
            return state(session)


def sgd():
    return tf.train.GradientDescentOptimizer(0.1)


def build(model, optimizer=sgd, assignment=None, call=(), **keywords):
    infeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices((X, Y)))
    network = model.parallelize().pipeline_network("loss", head, fields=["x", "y"], **dict(call))
    training = compose.Training(optimizer, learning_rate=None)
    arguments = compose.pipeline_arguments(network, assignment or model.pipeline_assignment(), training)
    keywords.update(repeat_count=STEPS, infeed_queue=infeed, outfeed_queue=ps.OutfeedQueue())
    return ps.pipeline(**arguments, gradient_accumulation_count=COUNT, **keywords), infeed


def assert_trains_to(expected, op, infeed):
    with ps.Session() as session:
        session.run([tf.global_variables_initializer(), infeed.initializer])
        session.run(op)
        found = state(session)
    assert set(found) == set(expected)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default():
        yield


@pytest.mark.parametrize(
    "optimizer, keywords",
    [
        (sgd, {"pipeline_schedule": "Interleaved", "devices": ["/CPU:0", "/CPU:1", "/CPU:2"]}),
        (lambda: tf.train.AdamOptimizer(0.01), {"recompute": True}),
    ],
)
def test_cuts_inside_residual_blocks_leave_every_variable_as_a_plain_loop_does(optimizer, keywords):
    model = compose.pipelined(Model()).set_start_point_list(POINTS)
    built = build(model, optimizer, call={"scale": 0.5}, **keywords)
    assert_trains_to(plain_loop(Model, optimizer, scale=0.5), *built)
    rows = compose.allocation()
    assert [(row.device, row.variables) for row in rows] == [
        (0, ("embed", "block0/attention")),
        (1, ("block0/output",)),
        (2, ("block1/attention", "block1/output")),
        (0, ("block2/attention", "block2/output", "head")),
    ]
    assert "Cos:0" in rows[0].sends and "Cos:0" not in rows[1].sends
    if "devices" in keywords:
        devices = {variable.op.name: variable.device for variable in tf.trainable_variables()}
        assert all(devices[name] == f"/device:CPU:{row.device}" for row in rows for name in row.variables)
        assert "closure" in [finding.kind for finding in ps.check_portable(built[0]) if finding.refused]


def test_layers_per_ipu_gives_the_ends_to_the_first_and_last_device(capsys):
    model = compose.pipelined(Model()).set_layers_per_ipu("encoder.blocks", [0, -1, -1, 0], ipus_per_replica=4)
    assert capsys.readouterr().out.splitlines() == [
        "stage  device  layers",
        "0      0       (start)",
        "1      1       encoder.blocks__0",
        "2      2       encoder.blocks__1, encoder.blocks__2",
        "3      3       (end)",
    ]
    assert_trains_to(plain_loop(Model, sgd), *build(model))
    assert [row.parameters for row in compose.allocation()] == [16, 32, 64, 16]


def test_any_assignment_of_the_stretches_works_also_when_the_stages_are_called_plainly():
    model = compose.pipelined(Model()).set_start_point_list([*POINTS, ("heads['main'][0]", 1)]).parallelize()
    network = model.pipeline_network("x", fields="x")
    first, second = network.stages(compose.Assignment.split_before(network.layers, ["heads.main__0"]))
    with tf.variable_scope("", reuse=tf.AUTO_REUSE):
        results = [second(*first(tf.constant(X[0]))), network(tf.constant(X[0])), Model()(tf.constant(X[0]))]
    assert compose.allocation()[1].variables == ("head",)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        staged, whole, plain = session.run(results)
    assert np.array_equal(staged, plain) and np.array_equal(whole, plain)


@pytest.mark.parametrize("measured", [True, False])
def test_the_planner_takes_the_stretches_for_layers(monkeypatch, measured):
    def make():
        network = compose.pipelined(Model()).set_start_point_list(POINTS[1:]).parallelize().pipeline_network
        dataset = tf.data.Dataset.from_tensors((X[0], Y[0])).repeat()
        return network("loss", head, fields=["x", "y"]), compose.Training(sgd, learning_rate=None), dataset

    monkeypatch.setattr("pipestages.compose.planning.can_measure", lambda: measured)
    profile = compose.profile_layers(make, 2, jit=False)
    assert [layer.parameters for layer in profile.layers] == [48, 32, 48] and profile.ties == ((0, 2),)
    assert all(layer.forward > 0 for layer in profile.layers)


def test_a_keras_model_with_its_own_call():
    class Net(tf.keras.Model):
        def __init__(self):
            super().__init__(name="net")
            fills = [tf.keras.initializers.Constant(value) for value in (0.1, -0.2)]
            self.blocks = [tf.keras.layers.Dense(4, kernel_initializer=fills[n], name=f"d{n}") for n in range(2)]

        def call(self, x):
            return x + self.blocks[1](tf.tanh(self.blocks[0](x)))

    plain = Net()
    built = build(compose.pipelined(plain).set_start_point("blocks__1", ipu_id=1))
    assert_trains_to(plain_loop(Net, sgd), *built)
    assert len(plain.trainable_weights) == 4 and [row.parameters for row in compose.allocation()] == [20, 20]


@pytest.mark.parametrize(
    "points, message",
    [
        ([("unused", 1)], "never called 'unused'"),
        (POINTS[::-1], "calls 'encoder.blocks__0.output' without having called 'encoder.blocks__2'"),
    ],
)
def test_a_start_point_that_is_not_reached_in_turn_is_named_and_the_model_left_as_it_was(points, message):
    plain = Model()
    holders = [plain, plain.encoder, *plain.encoder.blocks]
    before = [{name: id(value) for name, value in vars(holder).items()} for holder in holders]
    with pytest.raises(UserError, match=message):
        build(compose.pipelined(plain).set_start_point_list(points))
    assert [{name: id(value) for name, value in vars(holder).items()} for holder in holders] == before
    assert type(plain) is Model and [type(block) for block in plain.encoder.blocks] == [Block] * 3


class Wrapped(compose.PipelineMixin):
    def __init__(self, around, inner=tf.tanh):
        self.around, self.first = around, Dense("first")
        self.parts = collections.namedtuple("Parts", "inner")(inner)

    def __call__(self, x):
        x = self.first(x)
        return self.around(lambda: self.parts.inner(x))


def on_own_device(function):
    with tf.device("/CPU:0"):
        return function()


@pytest.mark.parametrize(
    "model, message",
    [
        (Wrapped(lambda f: tf.cond(tf.constant(True), f, f)), "'parts__0' is called inside a conditional"),
        (Wrapped(on_own_device), "inside the model's own tf.device scope"),
        (Wrapped(lambda f: f(), lambda x: x @ x), r"In stage 1 \(stage1\): Dimensions must be equal"),
    ],
)
def test_faults_in_the_call_name_their_place(model, message):
    with pytest.raises(ValueError, match=message):
        build(model.set_start_point("parts.0", 1))


def test_graphcore_refuses_a_cut_through_a_call(install):  # noqa: F811
    install()
    with pytest.raises(UserError, match="'parts__0' cannot be expressed on the Graphcore back end"):
        build(Wrapped(lambda f: f()).set_start_point("parts.0", 1), pipeline_schedule="Sequential")


@pytest.mark.parametrize("path", ["blocks__2", "blocks.2", "blocks[2]", "blocks[-1]", " blocks[ 2 ]"])
def test_every_spelling_of_an_index_is_one_path(path):
    model = compose.pipelined(Model()).set_start_point(f"encoder.{path}.attention", ipu_id=1).parallelize()
    assert model.pipeline_assignment() == compose.Assignment([["(start)"], ["encoder.blocks__2.attention"]])


@pytest.mark.parametrize(
    "points, message",
    [
        ([("encoder.block[2].atention", 1)], "nothing at .* nearest layers are: encoder.blocks__2.attention, "),
        ([("encoder.blocks__3", 1)], r"nearest layers are: encoder.blocks__\d, "),
        ([("encoder.blocks", 1)], r"is a list, not a layer .* encoder.blocks__\d, "),
        ([("", 1)], "A path is text"),
        ([("embed", -1)], "The ipu_id of 'embed' is -1"),
        ([("embed", 1), ("embed", 2)], "listed twice"),
        (["embed"], "a pair"),
    ],
)
def test_bad_start_points(points, message):
    with pytest.raises(UserError, match=message):
        compose.pipelined(Model()).set_start_point_list(points)


def test_a_block_that_is_listed_twice_can_be_cut_before_but_not_inside():
    model = compose.pipelined(Model())
    model.encoder.blocks *= 2
    with pytest.raises(UserError, match="encoder.blocks__1 and encoder.blocks__4 are one object"):
        model.set_start_point("encoder.blocks__4.output", 1)
    with tf.variable_scope("", reuse=tf.AUTO_REUSE):
        network = model.set_start_point("encoder.blocks__4", 1).parallelize().pipeline_network("x", fields="x")
        first, second = network.stages(model.pipeline_assignment())
        second(*first(tf.constant(X[0])))
    assert compose.allocation()[1].variables == ("head",)
