"""The key `precision_policy`, for a user's model and for the bundled ones."""

import pytest

from pipestages.cli.main import main
from pipestages.run import Mode, training
from pipestages.run.job import load_job, load_model
from pipestages.run.runner import Runner, fresh_graph
from pipestages.run.storage.reading import read_weights
from pipestages.tfcompat import tf
from tests.precision.helpers import LOW, live_ops, types_of

TOY = "model: tests.run.toy:Toy\nnum_train_steps: 2\nprecision_policy:\n  autocast: float16\n  fused_adam: yes\n"
SMALL_BERT = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 200, "seq_length": 24, "num_hidden_layers": 1}


@pytest.fixture
def command(tmp_path):
    (tmp_path / "toy.yml").write_text(TOY)
    return lambda name, *flags: main([name, str(tmp_path / "toy.yml"), "--output", str(tmp_path / "out"), *flags])


def traced(model, mode):
    with fresh_graph(model.config):
        runner = Runner(model, mode)
        runner.build(model.train_data(0))
        return live_ops(tf.get_default_graph())


def test_an_inline_policy_trains_and_a_resume_must_keep_it(command, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(training, "draw_loss_curve", lambda folder: None)  # slower than the training
    assert command("train", "--set", "validation=no") == 0
    assert "loss_scale/scale" in read_weights(str(tmp_path / "out"))
    assert command("train", "--set", "precision_policy=float32") == 2
    assert "precision_policy was" in capsys.readouterr().err


def test_verify_runs_its_plain_loop_under_the_policy(command):
    assert command("verify", "--steps", "3", "--set", "dynamic_scale=yes") == 0


@pytest.mark.parametrize("mode", [Mode.EVAL, Mode.PREDICT])
def test_inference_is_cast_too(mode):
    model = load_model({"model": "tests.run.toy:Toy", "precision_policy": LOW})
    assert types_of(traced(model, mode), "MatMul") == [LOW, LOW]


def test_a_gaudi_configs_switches_reach_berts_optimizer(tmp_path):
    (tmp_path / "gaudi_config.json").write_text('{"use_fused_adam": false, "use_fused_clip_norm": true}')
    layout = {"pipeline_stages": [["emb", "pos", "hid", "mlm", "nsp"]], "device_mapping": [0], "generated_data": True}
    model = load_job("bert-tiny", overrides=[SMALL_BERT, layout, {"gaudi_config": str(tmp_path)}]).model
    with fresh_graph(model.config):
        runner = Runner(model, Mode.TRAIN)
        outputs = [tf.constant(0.0)] * len(runner.program.outputs)
        scaler = runner.options["precision"].optimizer_function(runner.program.optimizer_function)(*outputs).opt.opt
    assert scaler.fuses_clipping and not scaler.opt.opt.fused
