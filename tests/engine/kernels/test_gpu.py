"""What can be seen of a pipeline for GPUs without one: where its ops are placed, and what it asks of a session."""

import pytest

import pipestages as ps
from pipestages import tfcompat
from pipestages.graph.walking import in_order, sources
from pipestages.session import session_config
from pipestages.tfcompat import IS_TF1, tf
from tests.engine import models
from tests.engine.harness import Case, assert_same, counting, examples, run_once, run_pipelined, run_plain, same, sgd

GPUS = ["/GPU:0", "/GPU:1", "/GPU:2"]
pytestmark = pytest.mark.skipif(IS_TF1, reason="TensorFlow 1.15 for the CPU knows no GPU kernels")


def live_ops(model):
    infeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices(examples(4)))
    op = ps.pipeline(model(), 4, infeed_queue=infeed, optimizer_function=sgd(), outfeed_mask=[True], devices=GPUS)
    return in_order([op], sources)


def stays_in_host_memory(op):
    definition = tfcompat.op_definition(op.graph, op.type)
    arguments = {argument.name for argument in (*definition.input_arg, *definition.output_arg)}
    for kernel in tfcompat.registered_kernels(op.type):
        allowed = {one.name: one.allowed_values.list.type for one in kernel.constraint}
        fits = all(op.node_def.attr[name].type in types for name, types in allowed.items())
        if kernel.device_type in ("GPU", "DEFAULT") and fits and arguments <= set(kernel.host_memory_arg):
            return True
    return False


def test_each_action_is_one_call_on_its_stages_gpu():
    calls = [op for op in live_ops(models.batch_norm) if op.type == "StatefulPartitionedCall"]
    for stage in range(3):
        assert [op.device for op in calls if f"/stage_{stage}/" in op.name] == [f"/device:GPU:{stage}"] * 2
    assert sorted(op.device for op in calls if "/stage_" not in op.name) == sorted(
        [f"/device:GPU:{n}" for n in range(3)] * 2
    )


def test_what_steers_a_loop_never_enters_a_gpus_memory():
    deciding = [op.inputs[1].op for op in live_ops(models.plain) if op.type == "Switch" and "/device" in op.name]
    steering = in_order(deciding, lambda op: [] if op.type == "Enter" else [tensor.op for tensor in op.inputs])
    assert len(steering) > 30
    assert [op.name for op in steering if op.type != "Const" and not stays_in_host_memory(op)] == []


def test_the_infeed_is_staged_on_the_gpu_ahead_of_its_use():
    assert [op.device for op in live_ops(models.plain) if op.type == "Stage" and "/feed/" in op.name] == [
        "/device:GPU:0"
    ]


def test_memory_is_taken_as_needed_unless_the_user_gives_a_share(graph):
    live_ops(models.plain)
    assert session_config(graph).gpu_options.allow_growth
    share = tf.ConfigProto(gpu_options=tf.GPUOptions(per_process_gpu_memory_fraction=0.5))
    assert not session_config(graph, share).gpu_options.allow_growth


def test_the_graph_for_gpus_gives_the_plain_loops_result_wherever_it_is_placed():
    case = Case(models.tied_embedding, optimizer="adam", options={"devices": GPUS})
    assert_same(run_pipelined(case), run_plain(case))


def test_running_out_of_memory_names_the_stage_and_the_ways_out():
    def greedy(x):
        return tf.reduce_sum(tf.fill(tf.cast(x + 2**23, tf.int32) * [1, 1], x))

    with pytest.raises(tf.errors.ResourceExhaustedError, match="in stage 1. Use recomputation, a smaller micro-batch"):
        run_once([same, greedy], 1, counting())
