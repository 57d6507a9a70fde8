"""Models on one IPU, which the vendor's pipeline() would refuse as they stand."""

import numpy as np
import pytest

import pipestages as ps
from pipestages.errors import UserError
from pipestages.tfcompat import tf
from tests.graphcore.model import Program, X, assert_close, first, last, plain_loop

INFERENCE = {"inputs": None, "optimizer_function": None}


def whole(rate, x):
    return last(*first(rate, x))


@pytest.mark.parametrize("release, schedule", [("1.2", "Interleaved"), ("2.1", "Grouped"), ("3.4", "ZeroBubble")])
def test_one_stage_trains_like_a_plain_loop_with_any_count_and_schedule(install, release, schedule):
    sdk, options = install(release), ps.PipelineStageOptions({"partialsType": "half"})
    program = Program(
        [whole],
        count=3,
        repeat_count=2,
        replicas=2,
        pipeline_schedule=schedule,
        recompute=True,
        recomputation_mode="RecomputeThenBackpropagate",
        outfeed_mask=[True, False],
        accumulate_outfeed=True,
        forward_propagation_stages_poplar_options=[options],
    )
    weights, losses = plain_loop(steps=2, count=3, replicas=2)
    assert_close(program.run(), (weights, [losses.sum(axis=1)]))
    assert sdk.options.device_config[0].auto_count == 2
    given = sdk.calls["pipeline"][0]["forward_propagation_stages_poplar_options"]
    assert [one.convolution_options for one in given] == [{"partialsType": "half"}] * 2


@pytest.mark.parametrize(
    "data, stage",
    [
        ({"x": X, "more": {"y": 2 * X}}, lambda more, x: {"z": more["y"] - x}),
        (({"y": 2 * X}, X), lambda more, x: {"z": more["y"] - x}),
    ],
)
def test_one_stage_gets_its_element_as_it_is_nested(install, data, stage):
    install()
    assert_close(Program([stage], 1, data, **INFERENCE).run()[1], {"z": X[:1]})


def test_one_stage_needs_no_arguments(install):
    install()
    assert_close(Program([lambda: tf.constant(2.0)], 3, infeed_queue=None, **INFERENCE).run()[1], [np.full(3, 2)])


def test_one_concurrent_stage_keeps_its_ipus(install):
    sdk = install()
    program = Program([[tf.negative, tf.square]], 1, device_mapping=[[1, 0]], **INFERENCE)
    assert_close(program.run()[1], [-X[:1], X[:1] ** 2])
    assert sdk.options.device_config[0].auto_count == 2


@pytest.mark.parametrize("count, schedule", [(3, "Sequential"), (4, "Grouped")])
def test_inference_on_one_ipu_keeps_its_schedule_only_where_that_takes_the_count(install, count, schedule):
    sdk = install()
    assert_close(
        Program([tf.square, tf.negative], count, device_mapping=[0, 0], **INFERENCE).run()[1], [-(X[:count] ** 2)]
    )
    assert sdk.calls["pipeline"][0]["pipeline_schedule"].name == schedule


def test_the_stage_keeps_its_number_in_a_refusal(install):
    install()
    with pytest.raises(UserError, match="stage 0 cannot return None"):
        Program([lambda x: None], **INFERENCE)
