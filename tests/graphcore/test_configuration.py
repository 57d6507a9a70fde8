"""Who configures the IPUs, and with what."""

import pytest

import pipestages as ps
from pipestages import graphcore
from pipestages.errors import UserError
from pipestages.tfcompat import tf
from tests.graphcore.model import Program, X, assert_close, plain_loop


def own_options(sdk, ipus):
    if sdk.release < "2.1":
        return sdk.auto_select_ipus(sdk.create_ipu_config(), ipus)
    options = sdk.IPUConfig()
    options.auto_select_ipus = ipus
    return options


def last_options(sdk):
    return sdk.calls["configure_ipu_system"][-1]["config"]


def test_a_session_brings_back_the_ipus_of_its_graph(install):
    install()
    replicated = Program(replicas=2)
    with tf.Graph().as_default():
        single = Program()
    assert_close(replicated.run()[0], plain_loop(replicas=2)[0])
    assert_close(single.run()[0], plain_loop()[0])


def test_pipelines_of_one_graph_must_agree_on_the_ipus(install):
    install()
    Program()
    with pytest.raises(UserError, match="2 and 4 IPUs"):
        Program(replicas=2)


@pytest.mark.parametrize("release, directly", [("1.2", False), ("3.4", False), ("3.4", True)])
def test_the_programs_own_configuration_is_kept_and_checked(install, release, directly):
    sdk = install(release)
    (sdk.configure_ipu_system if directly else graphcore.configure)(own_options(sdk, 4))
    with pytest.raises(UserError, match="takes 2 IPUs.*configured 4"):
        Program()
    with pytest.raises(UserError, match="allow_recompute"):
        Program(replicas=2, recompute=True)
    assert_close(Program(replicas=2).run()[0], plain_loop(replicas=2)[0])
    assert len(sdk.calls["configure_ipu_system"]) == 1


def test_a_later_configuration_cannot_change_the_replicas_unseen(install):
    sdk, program = install(), Program()
    own_options(sdk, 8).configure_ipu_system()
    with pytest.raises(UserError, match="configured 8"):
        program.run()


def test_none_hands_the_configuration_back(install):
    sdk = install()
    graphcore.configure(own_options(sdk, 8))
    graphcore.configure(None)
    Program()
    assert last_options(sdk).auto_select_ipus == 2


def test_ipus_chosen_by_id_are_reported_as_unchecked(install, caplog):
    options = install().IPUConfig()
    options.select_ipus = [17]
    graphcore.configure(options)
    Program()
    assert "selected by id" in caplog.text


def test_the_pipeline_runs_on_the_device_of_its_queues(install):
    sdk = install()
    infeed = ps.InfeedQueue(tf.data.Dataset.from_tensors(X[0]).repeat(), device_ordinal=1)
    with pytest.raises(UserError, match="infeed has device_ordinal 1 and the outfeed 0"):
        Program(infeed_queue=infeed)
    keywords = {"infeed_queue": infeed, "outfeed_queue": ps.OutfeedQueue(device_ordinal=1)}
    with pytest.raises(UserError, match="how many IPUs device 0 has"):
        Program(**keywords)
    graphcore.configure(own_options(sdk, [1, 2]))
    tf.set_random_seed(5)
    program = Program(**keywords)
    program.infeed = infeed
    assert program.run()[0]["a"] > 1
    assert sdk.seeds == [(5, "/device:IPU:1", False)]


@pytest.mark.parametrize("release", ["1.2", "2.4", "2.5"])
def test_settings_are_applied_in_the_releases_form(install, release, caplog):
    sdk = install(release)
    graphcore.use_settings({"stochastic_rounding": True, "no_outlining": True, "profile": True, "rts": False})
    Program()
    options = last_options(sdk)
    assert options.floating_point_behaviour.esr is (sdk.StochasticRoundingBehaviour.ON if release == "2.5" else True)
    assert not options.floating_point_behaviour.oflo
    assert not (options.outline if release == "1.2" else options.optimizations.enable_graph_outlining)
    assert "on IPUs either: profile." in caplog.text


def test_the_scheduler_is_a_keyword_of_the_oldest_release(install):
    sdk = install("1.2")
    graphcore.use_settings({"scheduler": "shortest_path"})
    Program()
    assert last_options(sdk).scheduler == "ShortestPath"


def test_settings_that_share_a_dict_are_merged(install):
    sdk = install()
    graphcore.use_settings({"enable_conv_dithering": True, "gather_conv_output": False, "scheduler": "ShortestPath"})
    Program()
    assert last_options(sdk).convolutions.poplar_options == {"enableConvDithering": "true", "gatherConvOutput": "false"}
    assert last_options(sdk).scheduling.algorithm is sdk.SchedulingAlgorithm.SHORTEST_PATH


@pytest.mark.parametrize(
    "release, key, value",
    [
        ("2.0", "num_io_tiles", 32),
        ("2.1", "stable_norm", True),
        ("3.4", "scheduler", "best"),
        ("1.2", "scheduler", "best"),
    ],
)
def test_a_setting_that_the_release_lacks_is_refused(install, release, key, value):
    install(release)
    graphcore.use_settings({key: value})
    with pytest.raises(UserError, match=key):
        Program(count=8)


def test_io_tiles_change_the_counts_of_grouped(install):
    install()
    graphcore.use_settings({"num_io_tiles": 32})
    with pytest.raises(UserError, match="6 or more"):
        Program(count=4)
    assert_close(Program(count=7).run()[0], plain_loop(count=7)[0])
