"""What is known of the SDK only from memory must not be needed."""

import sys

import pytest

import pipestages as ps
from estimators import IPUPipelineEstimator, IPURunConfig, RunConfig
from pipestages import graphcore
from pipestages.errors import UserError
from pipestages.tfcompat import tf
from tests.estimators import helpers
from tests.graphcore.model import Program, assert_close, first, last, plain_loop
from tests.graphcore.stand_in import PACKAGE
from tests.graphcore.test_configuration import own_options

SPARE = """
    get_ipu_config reset_ipu_seed move_variable_initialization_to_cpu set_floating_point_behaviour_options _ALL_DEVICES
"""


class Opaque:
    """Older options whose fields have other names than we remember."""

    def __init__(self, inner):
        self.inner = inner


@pytest.fixture
def install_bare(install):
    def install_bare(release):
        sdk = install(release)
        for module in [module for name, module in sys.modules.items() if name.startswith(PACKAGE)]:
            for name in SPARE.split():
                vars(module).pop(name, None)
        if release < "2.1":
            utils = sys.modules[PACKAGE + ".utils"]
            utils.create_ipu_config = lambda **keywords: Opaque(sdk.create_ipu_config(**keywords))
            utils.auto_select_ipus = lambda opts, num_ipus: Opaque(sdk.auto_select_ipus(opts.inner, num_ipus))
            utils.set_recomputation_options = lambda opts, allow_recompute=True: opts
            utils.configure_ipu_system = lambda config: sdk.configure_ipu_system(config.inner)
        return sdk

    return install_bare


def test_one_process_can_load_one_bare_release_after_another(install_bare, caplog):
    for release in ("1.2", "2.0", "2.2", "3.4"):
        install_bare(release)
        graphcore.use_settings({"stochastic_rounding": False})
        with tf.Graph().as_default():
            tf.set_random_seed(1)
            assert_close(Program(replicas=2, recompute=True).run()[0], plain_loop(replicas=2)[0])
    assert "no reset_ipu_seed" in caplog.text


def test_concurrent_stages_are_recognised_by_public_names(install_bare):
    install_bare("2.2")
    assert_close(Program([[first], last], device_mapping=[[0], 1]).run()[0], plain_loop()[0])


def test_a_setting_without_its_setter_is_refused(install_bare):
    install_bare("1.4")
    graphcore.use_settings({"stochastic_rounding": True})
    with pytest.raises(UserError, match="stochastic_rounding"):
        Program()


def test_older_options_that_cannot_be_read_are_applied_and_reported(install_bare, tmp_path, caplog):
    options = Opaque(own_options(install_bare("1.4"), 2))
    config = RunConfig(IPURunConfig(4, options, num_shards=2))
    estimator = IPUPipelineEstimator(helpers.model_fn, tmp_path, config, {"pipeline_schedule": "Interleaved"})
    assert_close(helpers.weights(estimator.train(helpers.data(), steps=4)), helpers.plain_training(2)[0])
    assert "hide their number" in caplog.text


@pytest.mark.parametrize("answer", [list, object, lambda: [object()], lambda: None, lambda: {}["unconfigured"]])
def test_get_ipu_config_may_answer_anything(install, answer):
    sdk = install()
    sys.modules[PACKAGE + ".config"].get_ipu_config = answer
    for replicas in (1, 2):
        with tf.Graph().as_default():
            Program(replicas=replicas)
            ps.Session().close()
    assert [call["config"].auto_select_ipus for call in sdk.calls["configure_ipu_system"]] == [2, 4]
