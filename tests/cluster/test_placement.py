"""What lives on each device and what crosses between them, read from the graphs that TensorFlow really runs."""

from collections import Counter

import pytest

import pipestages as ps
from benchmarks.cluster_traffic import partitions, transfers
from pipestages.tfcompat import tf
from tests.cluster.servers import DEVICES, workers
from tests.engine import models
from tests.engine.conftest import graph  # noqa: F401
from tests.engine.harness import Case, assert_same, dense, run_pipelined, run_plain, started, weight

CPUS = [f"/device:CPU:{index}" for index in range(4)]


def two_stages():
    """One tensor crosses. The table is tied, `outer` has no device, and the conditional takes it as a variable."""
    outer = weight("outer", [4])

    def first(ids):
        return dense("first", models.normalize("norm", tf.nn.embedding_lookup(weight("table", [6, 4]), ids)))

    def second(h):
        h = tf.cond(h[0, 0] > 0, lambda: h * outer, lambda: h) + tf.nn.embedding_lookup(
            weight("table", [6, 4]), tf.argmax(h, 1)
        )
        return tf.reduce_mean(tf.matmul(dense("second", h), weight("table", [6, 4]), transpose_b=True))

    return [first, second]


def trained(stages, **options):
    infeed, outfeed = ps.InfeedQueue(tf.data.Dataset.from_tensors([0, 3, 5]).repeat()), ps.OutfeedQueue()

    def optimizer_function(loss):
        return ps.OptimizerFunctionOutput(ps.CrossReplicaOptimizer(tf.train.AdamOptimizer()), loss)

    options.update(infeed_queue=infeed, outfeed_queue=outfeed, optimizer_function=optimizer_function)
    op = ps.pipeline(stages, 4, **options)
    with started(infeed) as session:
        return partitions(session, op)


def each_micro_batch(graphs):
    """(source, target, op) for each tensor that crosses in a loop within a step."""
    inner = [one for one in transfers(graphs) if one.loop not in ("", "step")]
    return sorted((one.source, one.target, one.sender.op) for one in inner)


def boundary(first, second):
    """The activation and its gradient, and for each the signal that its receiver is ready."""
    return [(*ends, op) for ends in [(first, second), (second, first)] for op in ("LoopCond", "QueueDequeueV2")]


def residents(graphs):
    return {node.name: node.device for graph_def in graphs for node in graph_def.node if node.op == "VarHandleOp"}


def test_only_the_boundary_and_its_gradient_cross_between_devices():
    graphs = trained(two_stages(), devices=CPUS[:2], pipeline_schedule="ZeroBubble")
    first, second = (f"/job:localhost/replica:0/task:0{name}" for name in CPUS[:2])
    assert each_micro_batch(graphs) == boundary(first, second)
    stashes = {(n.attr["shared_name"].s, n.device) for g in graphs for n in g.node if n.op in ("Stage", "Unstage")}
    assert {device for _, device in stashes} == {first, second} and len(dict(stashes)) == len(stashes)


def test_workers_hold_their_own_stages_and_weights_and_gradients_cross_once_a_step():
    with workers(4):
        graphs = trained(two_stages(), replicas=2)
    assert each_micro_batch(graphs) == sorted(boundary(*DEVICES[:2]) + boundary(*DEVICES[2:]))
    homes = residents(graphs)
    for variable in tf.global_variables():
        is_second = variable.op.name.startswith(("second", "outer"))
        assert homes[variable.op.name] == DEVICES[is_second], variable.op.name
    shapes = {n.name: n.attr["shape"].shape for g in graphs for n in g.node if n.op == "VarHandleOp"}
    squares = Counter(device for name, device in homes.items() if tf.TensorShape(shapes[name]) == [4, 4])
    assert squares == dict(zip(DEVICES, [4, 4, 1, 1]))  # a kernel and two moments, and for each replica an accumulator
    table_reads = [one.target for one in transfers(graphs) if "table" in "".join(one.sender.input[:1])]
    assert len(table_reads) == len(set(table_reads))


def test_sharding_divides_optimizer_state_and_keeps_names_and_shapes():
    def layout(**options):
        with tf.Graph().as_default(), workers(2):
            stages = [lambda ids: tf.reduce_sum(dense("b", dense("a", tf.one_hot(ids, 4))))]
            homes = residents(trained(stages, replicas=2, **options))
            variables = {variable.op.name: variable.shape for variable in tf.global_variables()}
        held = Counter()
        for name, shape in variables.items():
            held[homes[name]] += shape.num_elements() * ("Adam" in name)
        return variables, held

    (variables, held), (divided_variables, divided) = layout(), layout(replicated_optimizer_state_sharding=True)
    assert variables == divided_variables
    assert (held, divided) == ({DEVICES[0]: 80}, {DEVICES[0]: 40, DEVICES[1]: 40})


@pytest.mark.parametrize("gpus, expected", [(4, [0, 1, 2, 3]), (2, [0, 0, 1, 1])])
def test_stages_go_to_the_gpus_and_neighbours_share_one(monkeypatch, graph, gpus, expected):  # noqa: F811
    monkeypatch.setattr(tf.config.experimental, "get_visible_devices", lambda kind: [kind] * gpus)
    stages = [lambda x, name=name: dense(name, x) for name in "abcd"]
    ps.pipeline(stages, 2, inputs=[tf.ones([3, 4])], outfeed_queue=ps.OutfeedQueue())
    assert [weight(name, [4, 4]).device for name in "abcd"] == [f"/device:GPU:{index}" for index in expected]
    assert all("GPU" not in op.device for op in graph.get_operations() if "Queue" in op.type)


def test_tensors_bypass_the_host_of_devices_that_have_no_queues(monkeypatch):
    """CPU:1 to CPU:3 play the GPUs here."""
    for module in ("storage", "couriers"):
        monkeypatch.setattr(f"pipestages.engine.{module}.host_of", lambda device: CPUS[0])
    case = Case(models.skips_and_passengers, options={"devices": CPUS[1:]})
    assert_same(run_pipelined(case), run_plain(case))
    crossing = each_micro_batch(trained(two_stages(), devices=CPUS[1:3]))
    assert [(source[-1], target[-1]) for source, target, op in crossing if op == "Unstage"] == [("1", "2"), ("2", "1")]


def test_idle_workers_and_sharding_without_room_are_reported(monkeypatch):
    said = []
    monkeypatch.setattr("pipestages.engine.build.report_once", said.append)
    with workers(3):
        trained(two_stages(), replicas=2, replicated_optimizer_state_sharding=True)
    assert "exists only once" in said[0] and "no work for /job:worker/task:2" in said[1]
