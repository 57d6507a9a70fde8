"""What lives on each device and what crosses between them, read from the graphs that TensorFlow really runs."""

from collections import Counter

import pytest

import pipestages as ps
from pipestages.run import Mode
from pipestages.run.runner import Runner
from pipestages.tfcompat import tf
from tests.bert.helpers import tiny
from tests.cluster.servers import DEVICES, workers
from tests.cluster.traffic import TracedRun, number_of
from tests.engine import models
from tests.engine.conftest import graph  # noqa: F401
from tests.engine.harness import Case, assert_same, dense, run_pipelined, run_plain, started, weight

CPUS = [f"/device:CPU:{index}" for index in range(4)]


def two_stages():
    """One tensor crosses. The table is tied, `outer` has no device, and the conditional takes it as a variable."""
    outer = weight("outer", [4])

    def first(ids):
        h = models.normalize("norm", tf.nn.embedding_lookup(weight("table", [6, 4]), ids))
        return tf.matmul(h, weight("first", [4, 4]))  # both B and W need its gradient

    def second(h):
        h = tf.cond(h[0, 0] > 0, lambda: h * outer, lambda: h) + tf.nn.embedding_lookup(
            weight("table", [6, 4]), tf.argmax(h, 1)
        )
        return tf.nn.l2_loss(tf.matmul(dense("second", h), weight("table", [6, 4]), transpose_b=True))

    return [first, second]


def trained(stages, counts=(3, 2), **options):
    """A traced step for each of `counts` micro-batches."""
    infeed, outfeed = ps.InfeedQueue(tf.data.Dataset.from_tensors([0, 3, 5]).repeat()), ps.OutfeedQueue()

    def optimizer_function(loss):
        return ps.OptimizerFunctionOutput(ps.CrossReplicaOptimizer(tf.train.AdamOptimizer()), loss)

    options.update(infeed_queue=infeed, outfeed_queue=outfeed, optimizer_function=optimizer_function)
    count = tf.placeholder(tf.int32, [])
    op = ps.pipeline(stages, count, **options)
    with started(infeed) as session:
        return [TracedRun(session, op, {count: number}) for number in counts]


def each_micro_batch(longer, shorter):
    """What one more micro-batch sends. The schedule's table and the step's losses only grow, and cross once."""
    more = longer.crossings - shorter.crossings
    return {key: times for key, times in more.items() if key in shorter.crossings}


def boundary(first, second):
    """The activation and its gradient."""
    return {(first, second, (3, 4)): 1, (second, first, (3, 4)): 1}


def journeys(run, shape):
    return sorted(key[:2] for key in run.crossings.elements() if key[2] == shape)


def residents(run):
    return {node.name: node for node in run.nodes if node.op == "VarHandleOp"}


def test_only_the_boundary_and_its_gradient_cross_between_devices():
    longer, shorter = trained(two_stages(), devices=CPUS[:2], pipeline_schedule="ZeroBubble")
    assert each_micro_batch(longer, shorter) == boundary(0, 1)
    stashes = {(n.attr["shared_name"].s, number_of(n.device)) for n in longer.nodes if n.op in ("Stage", "Unstage")}
    assert {device for _, device in stashes} == {0, 1} and len(dict(stashes)) == len(stashes)


def test_workers_hold_their_own_stages_and_weights_and_gradients_cross_once_a_step():
    with workers(4):
        _, run, shorter = trained(two_stages(), (1, 3, 2), replicas=2)  # the first step fills the second replica
    assert each_micro_batch(run, shorter) == {**boundary(0, 1), **boundary(2, 3)}
    homes = residents(run)
    for name in (variable.op.name for variable in tf.global_variables()):
        assert homes[name].device == DEVICES[name.startswith(("second", "outer"))], name
    squares = Counter(node.device for node in homes.values() if tf.TensorShape(node.attr["shape"].shape) == [4, 4])
    assert squares == dict(zip(DEVICES, [4, 4, 4, 4]))  # a kernel, two moments and an accumulator
    # Collectives carry the gradients, and no weight follows. The tied table and its gradient stay within each replica.
    assert shorter.devices_of("CollectiveReduce", "CollectiveReduceV2") == {0, 1, 2, 3}
    assert journeys(shorter, (4, 4)) == []
    assert journeys(shorter, (6, 4)) == [(0, 1), (1, 0), (2, 3), (3, 2)]


def test_sharding_deals_out_small_variables_and_keeps_names_and_shapes():
    def layout(**options):
        with tf.Graph().as_default(), workers(2):
            stages = [lambda ids: tf.reduce_sum(dense("b", dense("a", tf.one_hot(ids, 4))))]
            (run,) = trained(stages, [2], replicas=2, **options)
            variables = {variable.op.name: variable.shape for variable in tf.global_variables()}
        assert journeys(run, (4, 4)) == ([(0, 1), (0, 1), (1, 0), (1, 0)] if options else [])
        held = Counter()
        for name, shape in variables.items():
            held[residents(run)[name].device] += shape.num_elements() * ("Adam" in name)
        return variables, held

    (variables, held), (divided_variables, divided) = layout(), layout(replicated_optimizer_state_sharding=True)
    assert variables == divided_variables
    assert (held, divided) == ({DEVICES[0]: 80}, {DEVICES[0]: 40, DEVICES[1]: 40})


@pytest.mark.parametrize("virtual, expected", [(["half", "half"], [0, 1, 2, 3]), (None, [0, 0, 1, 1])])
def test_stages_go_to_the_gpus_and_neighbours_share_one(monkeypatch, graph, virtual, expected):  # noqa: F811
    monkeypatch.setattr(tf.config.experimental, "get_visible_devices", lambda kind: [kind] * 2)
    monkeypatch.setattr(tf.config.experimental, "get_virtual_device_configuration", lambda gpu: virtual)
    stages = [lambda x, name=name: dense(name, x) for name in "abcd"]
    ps.pipeline(stages, 2, inputs=[tf.ones([3, 4])], outfeed_queue=ps.OutfeedQueue())
    assert [weight(name, [4, 4]).device for name in "abcd"] == [f"/device:GPU:{index}" for index in expected]
    assert all("GPU" not in op.device for op in graph.get_operations() if "Queue" in op.type)


def test_tensors_bypass_the_host_of_devices_that_have_no_queues(monkeypatch):
    """CPU:1 to CPU:3 play the GPUs here."""
    for module in ("graph.storage", "engine.devices.transfers"):
        monkeypatch.setattr(f"pipestages.{module}.host_of", lambda device: CPUS[0])
    case = Case(models.skips_and_passengers, options={"devices": CPUS[1:]})
    assert_same(run_pipelined(case), run_plain(case))
    crossings = each_micro_batch(*trained(two_stages(), devices=CPUS[1:3]))
    assert {key: times for key, times in crossings.items() if key[2] == (3, 4)} == boundary(1, 2)


def test_idle_workers_and_sharding_without_room_are_reported(monkeypatch):
    said = []
    monkeypatch.setattr("pipestages.engine.build.report_once", said.append)
    with workers(3):
        trained(two_stages(), [], replicas=2, replicated_optimizer_state_sharding=True)
    assert "exists only once" in said[0] and "no work for /job:worker/task:2" in said[1]


def test_berts_key_for_sharding_reaches_the_pipeline_and_is_not_called_idle(caplog):
    runner = Runner(tiny(replicas=2, replicated_tensor_sharding=True), Mode.TRAIN)
    assert runner.options["replicated_optimizer_state_sharding"] and "tensor_sharding" not in caplog.text
