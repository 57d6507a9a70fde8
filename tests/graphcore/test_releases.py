"""The same programs on each release of the SDK."""

import json

import numpy as np
import pytest

import pipestages as ps
from pipestages.errors import UserError
from pipestages.graphcore import sdk as lookup
from pipestages.tfcompat import tf
from tests.graphcore.model import RATE, Program, X, assert_close, first, last, plain_loop, sgd
from tests.graphcore.releases import DEPRECATED, MODULES, RELEASES, SIGNATURES, entries


def test_the_table_holds_the_published_signatures(shared_data):
    published = json.loads((shared_data.parent / "ipu" / "signatures.json").read_text())["releases"]
    assert list(published) == RELEASES
    for release, facts in published.items():
        symbols = {name.split(".")[-1]: symbol for name, symbol in facts["symbols"].items()}
        for name, signature in SIGNATURES.items():
            assert entries(signature, release) == symbols[name]["params"]
            assert set(entries(DEPRECATED.get(name, ""), release)) == set(symbols[name].get("deprecated_params", ()))
        for name in set(symbols).intersection(w.split("@")[0] for names in MODULES.values() for w in names.split()):
            homes = [f"tensorflow.python.ipu.{home}" for home in MODULES if name in entries(MODULES[home], release)]
            assert symbols[name]["module"] in homes if symbols[name] else not homes


def test_a_refusal_names_the_release_in_which_the_table_has_the_keyword(install):
    checked = 0
    for symbol in ("pipeline", "PipelineStageOptions", "OptimizerFunctionOutput", "IPUInfeedQueue", "IPUOutfeedQueue"):
        names = [{entry.split("=")[0] for entry in entries(SIGNATURES[symbol], release)} for release in RELEASES]
        for earlier, release, before, after in zip(RELEASES, RELEASES[1:], names, names[1:]):
            for name in after - before:
                install(earlier)
                with pytest.raises(UserError, match=f"{name}.*SDK {release} or later"):
                    lookup.accepted(lookup.get(symbol), {name: 1})
                checked += 1
    assert checked == 22


def test_a_refusal_names_a_release_that_has_all_the_options(install):
    install("1.2")
    with pytest.raises(UserError, match="gradient_accumulation_dtype and offload_weights.*SDK 1.4 or later"):
        Program(offload_weights=True, gradient_accumulation_dtype=tf.float32)


def test_a_refusal_names_no_release_where_none_is_known(install):
    install("2.0")
    with pytest.raises(UserError, match="replica_group_size. Leave it out, or use an SDK that has it.$"):
        lookup.accepted(lambda x, name=None: x, {"replica_group_size": 2})


@pytest.mark.parametrize("release", RELEASES)
def test_replicated_training_equals_a_plain_loop(install, release):
    sdk, rate = install(release), tf.placeholder(tf.float32, [])
    step = tf.get_variable("step", initializer=0, trainable=False, use_resource=True)
    program = Program(
        inputs=[rate],
        optimizer_function=lambda *outputs: sgd(*outputs, apply_gradients_kwargs={"global_step": step}),
        repeat_count=2,
        replicas=2,
        recompute=True,
        reduction_method="mean",
        outfeed_mask=[True, False],
        accumulate_outfeed=True,
    )
    weights, losses = plain_loop(steps=2, replicas=2, mean=True)
    assert_close(program.run({rate: RATE}), ({**weights, "step": 2}, [losses.sum(axis=1)]))
    assert [device.auto_count for device in sdk.options.device_config] == [4]
    assert sdk.options.speed_size_config.allow_recompute
    assert len(sdk.calls["configure_ipu_system"]) == 1


@pytest.mark.parametrize("release", RELEASES)
def test_inference_outfeeds_a_dict(install, release):
    sdk = install(release)
    stages = [lambda x: x + 1, lambda x: x * 2, lambda x: {"y": x}]
    program = Program(stages, 3, {"x": X}, inputs=None, optimizer_function=None, pipeline_schedule="interleaved")
    assert_close(program.run(session_class=tf.Session)[1], {"y": (X[:3] + 1) * 2})
    assert sdk.options.device_config[0].auto_count == 4
    assert not sdk.options.speed_size_config.allow_recompute


def pooled(rate, hidden, x):
    return last(rate, ps.cross_replica_mean(hidden), x)


SERIALIZED = {"batch_serialization_iterations": 2}
SLICES = {"weight_update_poplar_options": ps.PipelineStageOptions(slice_options={"availableMemoryProportion": "0.1"})}
# The name in the refusal, the first release that has it, and a use.
ARRIVALS = [
    ("batch_serialization_iterations", "1.3", lambda: Program(**SERIALIZED)),
    ("offload_activations", "1.3", lambda: Program(offload_activations=True)),
    ("replicated_optimizer_state_sharding", "1.3", lambda: Program(replicated_optimizer_state_sharding=True)),
    ("prefetch_depth", "1.3", lambda: ps.InfeedQueue(tf.data.Dataset.from_tensors(1), prefetch_depth=2)),
    ("gradient_accumulation_dtype", "1.4", lambda: Program(gradient_accumulation_dtype=tf.float32)),
    ("recomputation_mode", "1.4", lambda: Program(recomputation_mode="RecomputeThenBackpropagate")),
    ("wait_for_completion", "2.0", lambda: Program().outfeed.dequeue(wait_for_completion=True)),
    ("gradient of cross_replica_sum", "2.1", lambda: Program([first, pooled], replicas=2)),
    ("concurrent stages", "2.2", lambda: Program([[first], last])),
    ("-1 in device_mapping", "2.2", lambda: Program(device_mapping=[-1, 1])),
    ("tensor as gradient_accumulation_count", "2.3", lambda: Program(count=tf.constant(4))),
    ("slice_options", "2.3", lambda: Program(**SLICES)),
    ("buffer_depth", "2.4", lambda: ps.OutfeedQueue(buffer_depth=2)),
    ("optimise_latency", "2.5", lambda: ps.OutfeedQueue(optimise_latency=True)),
    ("reduction_method RUNNING_MEAN", "2.5", lambda: Program(reduction_method="running_mean")),
]


@pytest.mark.parametrize("name, release, use", ARRIVALS, ids=[arrival[0] for arrival in ARRIVALS])
def test_an_option_is_refused_by_name_until_its_release(install, name, release, use):
    install(RELEASES[RELEASES.index(release) - 1])
    with pytest.raises(UserError, match=f"{name}.*SDK {release} or later"):
        use()
    install(release)
    with tf.Graph().as_default():
        use()


def test_an_old_release_joins_replicas_off_the_way_to_the_loss(install):
    def reporting(rate, hidden, x):
        rate, loss = last(rate, hidden, x)
        return rate, loss, ps.cross_replica_mean(tf.stop_gradient(loss))

    install("2.0")
    program = Program([first, reporting], replicas=2, optimizer_function=lambda rate, loss, mean: sgd(rate, loss))
    (found, (_, _, means)), (weights, losses) = program.run(), plain_loop(replicas=2)
    assert_close((found, means[:, 1]), (weights, losses[0].mean(axis=1)))


@pytest.mark.parametrize("release", ["1.4", "2.0", "3.4"])
def test_a_dequeue_behind_the_pipeline_has_the_entries_of_that_run(install, release):
    install(release)
    program = Program(outfeed_loss=True)
    with tf.control_dependencies([program.op]):
        losses = program.outfeed.dequeue()
    with ps.Session() as session:
        session.run([tf.global_variables_initializer(), program.infeed.initializer])
        assert_close(np.array([session.run(losses) for _ in range(2)]), plain_loop(steps=2)[1][..., 0])


def test_every_hint_reaches_the_vendor(install):
    sdk, options = install(), ps.PipelineStageOptions({"partialsType": "half"}, {"availableMemoryProportion": "0.2"})
    switches = {
        name: True
        for name in (entry.split("=")[0] for entry in entries(SIGNATURES["pipeline"], "3.4"))
        if name.startswith(("offload", "replicated"))
    }
    Program(
        forward_propagation_stages_poplar_options=[options, ps.PipelineStageOptions()],
        backward_propagation_stages_poplar_options=[ps.PipelineStageOptions(), options],
        recomputation_mode="RecomputeAndBackpropagateInterleaved",
        gradient_accumulation_dtype=tf.float32,
        device_mapping=[1, 0],
        name="mine",
        **SLICES,
        **switches,
    )
    (given,) = sdk.calls["pipeline"]
    assert len(switches) == 6 and all(given[name] is True for name in switches)
    assert given["forward_propagation_stages_poplar_options"][0].convolution_options == {"partialsType": "half"}
    assert given["backward_propagation_stages_poplar_options"][1].matmul_options == options.matmul_options
    assert given["weight_update_poplar_options"].slice_options == {"availableMemoryProportion": "0.1"}
    assert given["recomputation_mode"] is sdk.RecomputationMode.RecomputeAndBackpropagateInterleaved
    assert (given["gradient_accumulation_dtype"], given["device_mapping"], given["name"]) == (
        tf.float32,
        [1, 0],
        "mine",
    )


@pytest.mark.parametrize("release", ["1.2", "2.2"])
def test_a_mask_that_hides_everything_needs_no_queue(install, release):
    install(release)
    assert_close(Program(outfeed_mask=[True, True], outfeed_queue=None).run()[0], plain_loop()[0])


@pytest.mark.parametrize("release", ["2.0", "2.1"])
def test_an_accumulated_outfeed_sums_in_the_chosen_dtype(install, release):
    install(release)
    program = Program(
        [tf.identity, tf.identity],
        data=np.full(8, 30000, np.float16),
        inputs=None,
        optimizer_function=None,
        repeat_count=2,
        accumulate_outfeed=True,
        accumulate_outfeed_dtype=tf.float32,
    )
    assert program.run()[1][0].tolist() == [120000, 120000]


def test_batch_serialization_reads_that_many_more_micro_batches(install):
    install("1.3")
    weights, losses = plain_loop(count=6)
    program = Program(count=3, outfeed_loss=True, accumulate_outfeed=True, **SERIALIZED)
    assert_close(program.run(), (weights, np.array([losses.sum()])))


def test_a_tensor_count_is_fed_per_run(install):
    install("2.3")
    count = tf.placeholder(tf.int32, [])
    assert_close(Program(count=count).run({count: 8})[0], plain_loop(count=8)[0])
    with pytest.raises(UserError, match="MEAN with a fixed count"):
        Program(count=count, reduction_method="mean")


def test_an_old_queue_that_is_in_use_cannot_change_its_replicas(install):
    install("2.0")
    infeed = ps.InfeedQueue(tf.data.Dataset.from_tensor_slices(X))
    assert infeed.initializer is infeed.initializer
    with pytest.raises(UserError, match="initializer after pipeline"):
        Program(infeed_queue=infeed, replicas=2)


@pytest.mark.parametrize("release", ["1.3", "1.4"])
def test_a_checkpoint_is_the_vendors_or_is_reported(install, release, graph, caplog):
    install(release)
    Program([lambda rate, x: ps.recomputation_checkpoint(first(rate, x)), last])
    assert any("vendor_checkpoint" in op.name for op in graph.get_operations()) == (release == "1.4")
    assert ("recomputation_checkpoint has no effect" in caplog.text) == (release == "1.3")
