"""`IPUConfig`, and the functions that came before it."""

import numpy as np
import pytest


def test_a_configuration_survives_json_and_shares_nothing(ipu):
    config, other = ipu.config.IPUConfig(), ipu.utils.IPUConfig()
    config.auto_select_ipus = (np.int64(2), 4)
    config.matmuls.poplar_options["partialsType"] = "half"
    config.optimizations.math.fast = True
    config.scheduling.algorithm = ipu.config.SchedulingAlgorithm.POST_ORDER
    config.floating_point_behaviour.esr = ipu.config.StochasticRoundingBehaviour.from_bool(True)
    assert other.matmuls.poplar_options == config.convolutions.poplar_options == {}
    other.from_json(config.to_json())
    assert other.to_dict() == config.to_dict() and other.to_dict()["optimizations.math.fast"] is True
    assert config.io_tiles.get_attribute_metadata("num_io_tiles").default == 0


def test_what_is_applied_is_a_copy(ipu):
    with pytest.raises(RuntimeError, match="No IPU devices"):
        ipu.utils.get_ipu_config()
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = [2, 8]
    config.configure_ipu_system()
    config.auto_select_ipus = 1
    assert ipu.utils.get_num_of_ipus_in_device("/device:IPU:1") == 8 and len(ipu.config.get_ipu_config()) == 2


@pytest.mark.parametrize(
    "settings, kind, phrase",
    [
        ({"alow_recompute": True}, ValueError, "is not a valid attribute of this config. Did you mean 'allow_recom"),
        ({"norms.stable": True}, ValueError, "is not a valid attribute of this config"),
        ({"allow_recompute": "yes"}, TypeError, "allow_recompute"),
        ({"auto_select_ipus": [1.5]}, TypeError, "auto_select_ipus"),
        ({"norms": {}}, Exception, "group of settings"),
        ({"auto_select_ipus": 1, "select_ipus": 0}, Exception, "Only one of"),
        ({"experimental.multi_replica_distribution.process_count": 2}, NotImplementedError, "several processes"),
    ],
)
def test_mistakes(ipu, settings, kind, phrase):
    config = ipu.config.IPUConfig()
    with pytest.raises(kind, match=phrase):
        config.from_dict(settings)
        config.configure_ipu_system()


def test_what_is_only_recorded_is_reported(ipu, caplog):
    config = ipu.utils.set_matmul_options(ipu.utils.create_ipu_config(), {"partialsType": "half"})
    config.from_dict({"auto_select_ipus": 2, "floating_point_behaviour.esr": True})
    config.configure_ipu_system()
    ipu.utils.reset_ipu_seed(1)
    assert "no effect here: floating_point_behaviour.esr, set_matmul_options." in caplog.text
    assert "reset_ipu_seed has no effect" in caplog.text


def test_the_old_setters_return_their_options(ipu):
    utils = ipu.utils
    options = utils.create_ipu_config(selection_order=utils.SelectionOrder.SNAKE)
    assert utils.set_matmul_options(options, {"partialsType": "half"}, clear_pass_type=True) is options
    assert utils.set_recomputation_options(options).allow_recompute
    assert not utils.set_recomputation_options(options, allow_recompute=False).allow_recompute
    with pytest.raises(NotImplementedError, match="PRE_COMPILE"):
        utils.configure_ipu_system(utils.set_ipu_connection_type(options, utils.DeviceConnectionType.PRE_COMPILE))
