"""A step happens whole or not at all, and what goes wrong is named."""

import pytest
from tensorflow.python.ops import while_v2

import pipestages as ps
from pipestages.core.markers import skip_step_if
from pipestages.core.wrapper import OptimizerWrapper
from pipestages.tfcompat import tf
from tests.engine.harness import counting, run_once, same, scalar, sgd, started, variable_values


def tally(x):
    scalar("tally", 0, trainable=False).assign_add(x)
    return scalar(value=0) * x, x


@pytest.mark.parametrize("options", [{}, {"devices": ["/CPU:0", "/CPU:1"]}, {"pipeline_schedule": "GPipe"}])
def test_the_end_of_the_data_leaves_only_whole_steps(options):
    infeed, outfeed = counting(11), ps.OutfeedQueue()
    stages = [tally, lambda loss, x: (x, loss)]
    op = ps.pipeline(
        stages, 4, repeat_count=3, infeed_queue=infeed, outfeed_queue=outfeed, optimizer_function=sgd(), **options
    )
    with started(infeed) as session:
        for runs in (1, 2):
            with pytest.raises(tf.errors.OutOfRangeError):
                session.run(op)
            assert variable_values(session) == {"tally": 28 * runs, "w": -28 * runs}
            assert session.run(outfeed.dequeue())[0].tolist() == list(range(8))
            session.run(infeed.initializer)


def test_a_failure_in_a_stage_names_it_and_leaves_nothing_for_the_next_run():
    def second(loss, x):
        with tf.control_dependencies([tf.assert_none_equal(x, 2.0, message="not two")]):
            return tf.identity(loss)

    start = tf.placeholder_with_default(0.0, [])
    infeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices(start + tf.range(8.0)))
    op = ps.pipeline([tally, second], 4, infeed_queue=infeed, optimizer_function=sgd(), outfeed_mask=[True])
    with started(infeed) as session:
        with pytest.raises(tf.errors.InvalidArgumentError, match="(?s)not two.*stage_1|stage_1.*not two"):
            session.run(op)
        assert variable_values(session) == {"tally": 0, "w": 0}
        session.run(infeed.initializer, {start: 10})
        session.run(op)
        assert variable_values(session) == {"tally": 46, "w": -46}


@pytest.mark.parametrize("jit", [False, True])
def test_a_bad_index_is_an_error_with_and_without_xla(jit):
    with pytest.raises(tf.errors.InvalidArgumentError, match="stage_1"):
        run_once([same, lambda x: tf.gather([1.0, 2.0], tf.cast(x, tf.int32)) * x + 1], 4, counting(), jit=jit)


def test_a_skipped_step_drops_the_stages_writes():
    class SkipsLargeGradients(OptimizerWrapper):
        def apply_gradients(self, pairs):
            skip_step_if(pairs[0][0] > 10)
            return tf.cond(pairs[0][0] > 10, tf.no_op, lambda: tf.group(self.opt.apply_gradients(pairs)))

    function = sgd(wrap=SkipsLargeGradients)
    _, variables = run_once([tally, lambda loss, x: loss], 4, counting(), repeat_count=2, optimizer_function=function)
    assert variables == {"tally": 6, "w": -6}


def test_an_error_while_tracing_keeps_its_class_and_names_the_stage():
    def broken(x):
        return {}["key"]

    with pytest.raises(KeyError, match=r"stage 1 \(broken\)"):
        ps.pipeline([same, broken], 2, inputs=1.0)


def test_reading_what_another_stage_writes_is_refused():
    with pytest.raises(ValueError, match=r"tally is written in stage 0 \(tally\) and also used in stage 1"):
        run_once([tally, lambda loss, x: loss + scalar("tally")], 2, counting())


def test_waiting_for_an_outer_write_is_refused():
    increment = scalar().assign_add(1)

    def stage(x):
        with tf.control_dependencies([increment]):
            return x + 1

    with pytest.raises(ValueError, match="made outside the pipeline"):
        run_once([stage], 2, counting())


def test_an_outer_conditional_on_a_variable_is_never_silently_stale():
    step = tf.train.get_or_create_global_step()
    function = sgd(tf.cond(step < 1, lambda: 1.0, lambda: 10.0), apply_gradients_kwargs={"global_step": step})
    if tf.control_flow_v2_enabled():
        assert run_once([lambda: scalar() + 0], 1, repeat_count=2, optimizer_function=function)[1]["w"] == -10
    else:
        with pytest.raises(ValueError, match="global_step.*Make it inside"):
            run_once([lambda: scalar() + 0], 1, repeat_count=2, optimizer_function=function)


def test_nothing_of_a_micro_batch_stays_in_the_collections():
    def stage(x):
        w = tf.get_variable("w", [], regularizer=tf.square)
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, scalar("steps", trainable=False).assign_add(1))
        tf.summary.scalar("x", x)
        return tf.losses.mean_squared_error(x, w)

    run_once([stage], 2, counting(), optimizer_function=sgd())
    assert [len(tf.get_collection(key)) for key in ("update_ops", "losses", "summaries", "regularization_losses")] == [
        0,
        0,
        0,
        1,
    ]
    assert tf.train.export_meta_graph().graph_def.node


OPTIONS = ps.PipelineStageOptions({"partialsType": "half"})
TRAINING = {"optimizer_function": sgd()}


@pytest.mark.parametrize(
    "arguments, error, phrase",
    [
        ({"gradient_accumulation_count": None}, ValueError, "must be specified"),
        ({"gradient_accumulation_count": -1}, ValueError, "must be >= 0"),
        ({"gradient_accumulation_count": 0}, ValueError, "not 0"),
        ({"gradient_accumulation_count": 2**31}, ValueError, "max int32"),
        ({"gradient_accumulation_count": 2.5}, ValueError, "whole number"),
        ({"pipeline_depth": 3}, ValueError, "is 2 but its older name"),
        ({"repeat_count": 0}, ValueError, "repeat_count"),
        (
            {"reduction_method": "max", **TRAINING},
            ValueError,
            "Cannot parse max as one of GradientAccumulationReductionMethod.",
        ),
        ({"continuous_weight_updates": True}, NotImplementedError, "Continuous weight updates"),
        ({"pipeline_schedule": "zigzag"}, ValueError, "PipelineSchedule enumeration"),
        ({"recomputation_mode": 7}, ValueError, "RecomputationMode enumeration"),
        ({"computational_stages": same}, TypeError, "needs to be a list or a tuple"),
        ({"computational_stages": [same, 3]}, TypeError, "Stage 1 must be a callable"),
        ({"computational_stages": [[same, same], same], "device_mapping": [0, 1]}, ValueError, "as many devices"),
        ({"infeed_queue": [1]}, TypeError, "is not an instance of"),
        ({"device_mapping": 0}, TypeError, "device_mapping argument needs to be a list or a tuple"),
        ({"device_mapping": [0]}, ValueError, "Each stage must be mapped to an IPU.* 2 stages.* 1 entries"),
        (
            {"forward_propagation_stages_poplar_options": [OPTIONS]},
            ValueError,
            "poplar_options must be a list or a tuple",
        ),
        ({"forward_propagation_stages_poplar_options": [{}, {}]}, TypeError, "forward_propagation"),
        ({"weight_update_poplar_options": {}, **TRAINING}, TypeError, "to be of type PipelineStageOptions"),
        ({"outfeed_loss": True}, ValueError, "An optimizer_function must be provided"),
        ({"outfeed_loss": True, "outfeed_mask": [True], **TRAINING}, ValueError, "Only one of"),
        ({"accumulate_outfeed": True}, ValueError, "An outfeed_queue must be provided"),
        ({"outfeed_mask": [True, True], **TRAINING}, ValueError, "need to match in size"),
        ({}, ValueError, "no outfeed_queue has been provided"),
        ({"optimizer_function": same}, TypeError, "optimizer_function: it must return an OptimizerFunctionOutput"),
        (
            {"replicated_optimizer_state_sharding": True, "offload_weight_update_variables": False},
            ValueError,
            "must be offloaded",
        ),
        ({"devices": ["cpu zero"]}, ValueError, "not a TensorFlow device name"),
        ({"recompute": [True]}, ValueError, "each of 2 stages"),
        ({"backend": "tpu"}, ValueError, "the choices are"),
    ],
)
def test_bad_arguments(arguments, error, phrase):
    with pytest.raises(error, match=phrase):
        ps.pipeline(
            **{"computational_stages": [same, same], "gradient_accumulation_count": 2, "inputs": 1.0, **arguments}
        )


def test_ipu_hints_are_reported_once(caplog):
    for _ in range(2):
        ps.pipeline([lambda: None], 1, offload_weights=True, forward_propagation_stages_poplar_options=[OPTIONS])
    assert (
        caplog.text.count("no effect on this back end: forward_propagation_stages_poplar_options, offload_weights") == 1
    )


def test_a_pipeline_inside_a_version_2_loop_is_refused():
    with pytest.raises(ValueError, match="use repeat_count"):
        while_v2.while_loop(lambda i: i < 2, lambda i: ps.pipeline([same], 1), [0])
