"""The vendor's errors, by class and phrase, and the flag that lifts those which are the hardware's."""

import re

import pytest

import ipu_compat
from pipestages.tfcompat import tf
from tests.ipu_compat.programs import Program, configure, counting, descent, execute, identity, needs_keras

TRAINS = {"optimizer_function": "descent"}
SERIALIZED = {"batch_serialization_iterations": 2}


def scaled(x):
    with tf.variable_scope("scope", reuse=tf.AUTO_REUSE):
        return x * tf.get_variable("w", initializer=1.0)


def arguments(ipu, given):
    """`given` over those of a pipeline that works. A name stands for something that needs `ipu` to be made."""
    ops, queues = ipu.pipelining_ops, ipu.ipu_outfeed_queue
    named = {
        "descent": descent(ipu),
        "last": queues.IPUOutfeedQueue(queues.IPUOutfeedMode.LAST),
        "one option": [ops.PipelineStageOptions()],
        **ops.PipelineSchedule.__members__,
        **ops.RecomputationMode.__members__,
    }
    return {key: named.get(value, value) if isinstance(value, str) else value for key, value in given.items()}


def build(ipu, given):
    defaults = {"computational_stages": [scaled, identity], "gradient_accumulation_count": 4, "inputs": 1.0}
    outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()
    return ipu.pipelining_ops.pipeline(**{**defaults, "outfeed_queue": outfeed, **arguments(ipu, given)})


MISTAKES = [
    ({"gradient_accumulation_count": None}, ValueError, "must be specified"),
    ({"gradient_accumulation_count": -1}, ValueError, "must be >= 0"),
    ({"gradient_accumulation_count": 2**31}, ValueError, "max int32"),
    ({**TRAINS, "reduction_method": None}, ValueError, "Cannot parse None as one of GradientAccumulationReductionMe"),
    ({"continuous_weight_updates": True}, NotImplementedError, "Continuous weight updates"),
    ({"pipeline_schedule": 0}, TypeError, "PipelineSchedule enumeration"),
    ({"pipeline_schedule": "grouped"}, TypeError, "PipelineSchedule enumeration"),
    ({"recomputation_mode": "auto"}, TypeError, "RecomputationMode enumeration"),
    ({"computational_stages": identity}, TypeError, "needs to be a list or a tuple"),
    ({"infeed_queue": [1]}, TypeError, "is not an instance of"),
    ({"device_mapping": range(2)}, TypeError, "device_mapping argument needs to be a list or a tuple"),
    ({"device_mapping": [0]}, ValueError, "Each stage must be mapped to an IPU"),
    ({"computational_stages": [[scaled] * 2, identity], "device_mapping": [0, 1]}, ValueError, "concurrent"),
    ({"computational_stages": [[[scaled]], identity]}, NotImplementedError, "nests"),
    ({"forward_propagation_stages_poplar_options": [1, 2]}, TypeError, "forward_propagation_stages_poplar_options"),
    ({**TRAINS, "backward_propagation_stages_poplar_options": "one option"}, ValueError, "must be a list or a tuple"),
    ({**TRAINS, "weight_update_poplar_options": {}}, TypeError, "poplar_options to be of type PipelineStageOptions"),
    ({"outfeed_loss": True}, ValueError, "An optimizer_function must be provided"),
    ({**TRAINS, "outfeed_loss": True, "outfeed_mask": [False]}, ValueError, "Only one of `outfeed_loss` and `outfeed_"),
    ({"accumulate_outfeed": True, "outfeed_queue": None}, ValueError, "An outfeed_queue must be provided"),
    ({"accumulate_outfeed": True, "outfeed_queue": "last"}, ValueError, "it must be in IPUOutfeedMode ALL."),
    ({**TRAINS, "outfeed_loss": True, "outfeed_queue": None}, ValueError, "An outfeed_queue must be provided"),
    ({**TRAINS, "outfeed_mask": [True, False]}, ValueError, "need to match in size"),
    ({"outfeed_queue": None}, ValueError, "The last computational stage has tensor outputs"),
    ({**TRAINS, "computational_stages": [identity] * 2, "outfeed_queue": None}, ValueError, "no outfeed_queue has be"),
    ({**TRAINS, "computational_stages": [identity] * 2}, ValueError, "No variables to optimize"),
    ({"computational_stages": [lambda x: {"x": x}, identity]}, TypeError, "stage 0"),
    ({"computational_stages": [identity, lambda x: tf.no_op()], "outfeed_queue": None}, TypeError, "an operation"),
    (
        {**TRAINS, "replicated_optimizer_state_sharding": True, "offload_weight_update_variables": False},
        ValueError,
        "optimizer state must be offloaded",
    ),
]
LIMITS = [
    ({**TRAINS, **SERIALIZED, "reduction_method": "MEAN"}, ValueError, "batch_serialization_iterations != 1"),
    ({**SERIALIZED, "pipeline_schedule": "Grouped"}, NotImplementedError, "only supported with the `Sequential` sche"),
    ({**SERIALIZED, "device_mapping": [0, 1]}, NotImplementedError, "stages need to be mapped to a single IPU."),
    ({"computational_stages": [scaled]}, ValueError, "Pipeline requires at least two"),
    (
        {**TRAINS, "pipeline_schedule": "Interleaved", "device_mapping": [0, 0]},
        NotImplementedError,
        "The pipelining schedule",
    ),
]
LIMITS_WHEN_RUN = [
    ({"gradient_accumulation_count": 3}, tf.errors.FailedPreconditionError, "pipeline must be a multiple of 2"),
    ({**TRAINS, "gradient_accumulation_count": 2}, tf.errors.FailedPreconditionError, "must be a multiple of 4"),
    (
        {"computational_stages": [identity] * 3, "pipeline_schedule": "Interleaved"},
        tf.errors.FailedPreconditionError,
        "The number of iterations of the pipeline must be a multiple of 3",
    ),
    (
        {"computational_stages": [scaled] * 2},
        tf.errors.UnimplementedError,
        "can only be used by pipeline stages on the same IPU",
    ),
    (
        {"pipeline_schedule": "Sequential", "recomputation_mode": "RecomputeThenBackpropagate"},
        tf.errors.UnimplementedError,
        "does not support",
    ),
    (
        {"computational_stages": [identity, lambda x: (x, tf.cast(x, tf.int64))]},
        tf.errors.FailedPreconditionError,
        "Unsupported datatype int64 on index 1 of feed operation",
    ),
]


def cases(table):
    return pytest.mark.parametrize("given, kind, phrase", table, ids=[row[-1][:40] for row in table])


@cases(MISTAKES + LIMITS)
def test_errors_while_building(ipu, given, kind, phrase):
    with pytest.raises(kind, match=re.escape(phrase)):
        build(ipu, given)


@cases(LIMITS_WHEN_RUN)
def test_errors_wait_for_the_run(ipu, given, kind, phrase):
    op = build(ipu, given)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        with pytest.raises(kind, match=phrase):
            session.run({"nested": [op]})


def test_the_flag_lifts_the_limits_of_the_hardware(ipu):
    configure(ipu, 1)
    with ipu_compat.installed(hardware_limits=False):
        outer = tf.constant(2, tf.int64)
        stages = [lambda x: scaled(tf.cast(x * outer, tf.float32)), scaled, scaled]
        given = {**TRAINS, **SERIALIZED, "pipeline_schedule": "Interleaved", "reduction_method": "MEAN"}
        dataset = tf.data.Dataset.range(4).batch(2)
        program = Program(ipu, stages, 1, dataset, device_mapping=[0, 1, 0], **arguments(ipu, given))
        assert program.run().results()[0].tolist() == [[0, 2], [4, 6]]
        assert program.weights() == [pytest.approx(1 - 0.05 * 3 * 6)]
    assert ipu_compat.limits.enforced


def test_a_count_of_zero_builds_but_never_runs(ipu):
    op = build(ipu, {"gradient_accumulation_count": 0})
    with pytest.raises(tf.errors.FailedPreconditionError, match="is 0"):
        tf.Session().make_callable(op)()


def test_io_tiles_take_another_count_even_if_configured_late(ipu):
    programs = [Program(ipu, [identity] * 2, count, counting()) for count in (2, 5)]
    configure(ipu, 2, **{"io_tiles.num_io_tiles": 32})
    with pytest.raises(tf.errors.FailedPreconditionError, match="at least 4"):
        programs[0].run()
    assert len(programs[1].run().results()[0]) == 5


def test_tensors_cannot_be_captured(ipu):
    outer, earlier = tf.constant(2.0), []
    for stages in ([lambda x: x * outer, identity], [lambda x: earlier.append(x * 2) or x, lambda x: x + earlier[0]]):
        with pytest.raises(ValueError, match="Trying to capture the tensor"):
            build(ipu, {"computational_stages": stages})


@needs_keras
def test_the_learning_phase_of_keras_is_no_capture(ipu):
    layers = execute("import tensorflow as tf")["tf"].keras.layers
    stages = [lambda x: layers.Dropout(0.5)(x)] * 2
    assert Program(ipu, stages, 2, inputs=[[3.0]]).run().results()[0].tolist() == [[3], [3]]
