import subprocess
import sys
from pathlib import Path

import pytest

from bert.settings import resolve
from pipestages.cli.main import main
from pipestages.errors import UserError
from pipestages.run import Mode
from pipestages.run.job import load_job, load_model
from tests.bert.helpers import tiny


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"hiden_size": 8}, "Did you mean 'hidden_size'"),
        ({"num_attention_heads": 3}, r"hidden_size \(8\) must be a multiple of num_attention_heads \(3\)"),
        ({"groupbert": True, "groupbert_conv_group_size": 3}, "multiple of groupbert_conv_group_size"),
        ({"groupbert": True, "static_mask": True}, "need them in order"),
        ({"task": "squad", "static_mask": True}, "layout of pre-training records"),
        ({"seq_length": 17}, "max_position_embeddings is only 16"),
        ({"max_predictions_per_seq": 13}, "with a seq_length of 12"),
        ({"hidden_dropout_prob": 1}, "not including, 1"),
        ({"precision": "8"}, "one of 16, 32"),
        ({"pipeline_stages": [["emb", "pos", "hidd"]]}, "Did you mean 'hid'"),
        ({"pipeline_stages": [["emb", "pos", "hid"], ["mlm", "nsp"]]}, "has 1 hid, but num_hidden_layers is 2"),
        ({"pipeline_stages": [["emb", "emb", "pos", "hid", "hid", "mlm", "nsp"]]}, "needs 2 x emb, .* 2 x mlm, nsp"),
        ({"pipeline_stages": [["pos", "emb", "hid", "hid", "loc"]]}, "needs emb, pos, 2 x hid, loc, in that order"),
        ({"pipeline_stages": [["emb", "pos", "hid", "hid", "glu"]], "task_name": "stsb"}, "needs .* glu_reg"),
        ({"pipeline_stages": [[], ["emb", "pos", "hid", "hid", "loc"]]}, "an empty stage"),
        ({"pipeline_stages": [["emb", "pos", "hid", "hid", "loc"]], "device_mapping": [0, 1]}, "2 devices, but .* 1"),
        ({"pipeline_stages": [["emb", "pos", "hid", "hid", "loc"]], "shards": 2}, "shards is 2, but .* use 1"),
        ({"device_mapping": [0, 1], "shards": 3}, "shards is 3, but .* use 2"),
        ({"shards": 3}, "3 stages .* num_hidden_layers is 2"),
        ({"device_mapping": [0, 1, 0]}, "3 stages .* num_hidden_layers is 2"),
        ({"layers_per_ipu": [1, 1], "device_mapping": [1, 0]}, "layers_per_ipu and device_mapping"),
        ({"layers_per_ipu": [1, 1], "ipus_per_replica": 4}, "2 entries, but ipus_per_replica is 4"),
        ({"global_batch_size": 9, "micro_batch_size": 2}, "must be a multiple"),
        ({"global_batch_size": 8, "gradient_accumulation_count": 4}, "Remove one of the two"),
        ({"lr_schedule": "custom"}, "lr_schedule_by_step"),
        ({"task_name": "sst3"}, "Did you mean 'sst2'"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        tiny(**settings)


def test_a_config_without_a_model_key_has_graphcores_conventions():
    quirks = {"layer_norm_eps": 1e-3, "gelu_approximate": True, "use_qkv_bias": False, "use_debiasing": False}
    graphcore, standard = load_model({"task": "SQuAD"}).config, load_model({"task": "SQuAD", "model": "bert"}).config
    for name, value in quirks.items():
        assert graphcore[name] == value != standard[name]
    assert load_model({"task": "SQuAD", "layer_norm_eps": "1e-6"}).config["layer_norm_eps"] == 1e-6


def test_global_batch_size_is_rounded_only_by_graphcores_conventions(caplog):
    stages = [["emb", "pos"], ["hid", "hid"], ["mlm", "nsp"]]
    assert tiny(global_batch_size=512, pipeline_stages=stages).config["gradient_accumulation_count"] == 512
    config = tiny(global_batch_size=512, pipeline_stages=stages, conventions="graphcore").config
    assert config["gradient_accumulation_count"] == 516
    assert "512 becomes 516" in caplog.text


def test_stages_default_to_an_even_cut():
    config = tiny(task="squad", num_hidden_layers=5, shards=3).config
    assert config["pipeline_stages"] == [["emb", "pos", "hid"], ["hid", "hid"], ["hid", "hid", "loc"]]
    assert config["device_mapping"] == [0, 1, 2]
    by_count = tiny(task="squad", num_hidden_layers=5, shards=3, layers_per_ipu=[-1]).config
    assert by_count["pipeline_stages"] == config["pipeline_stages"]
    assert tiny(task="squad", num_hidden_layers=1).config["pipeline_stages"] == [["emb", "pos", "hid", "loc"]]


@pytest.mark.parametrize(
    "settings, layers, devices",
    [
        ({"layers_per_ipu": [0, 1, -1], "ipus_per_replica": 3}, [0, 1, 3], [0, 1, 2]),
        ({"layers_per_ipu": [-1]}, [2, 2], [0, 1]),
        ({"pipeline_schedule": "Looped"}, [1, 1, 1, 1], [0, 1, 0, 1]),
        ({"pipeline_schedule": "ZeroBubbleV"}, [1, 1, 1, 1], [0, 1, 1, 0]),
        ({"pipeline_schedule": "ZeroBubbleV", "num_hidden_layers": 3}, [1, 2], [0, 0]),
    ],
)
def test_other_ways_to_cut(settings, layers, devices):
    config = tiny(**{"num_hidden_layers": 4, **settings}).config
    assert [stage.count("hid") for stage in config["pipeline_stages"]] == layers
    assert config["device_mapping"] == devices
    assert resolve(config) == config == load_model(config).config  # As `verify` does, and as `plan` prints it.


def test_ipus_get_fixed_shapes_and_stochastic_rounding(monkeypatch, caplog):
    monkeypatch.setattr("bert.program.choose_backend", lambda: "graphcore")
    model = tiny(precision=16, trim_padding=True)
    model.program(Mode.EVAL, None)
    assert "trim_padding has no effect" in caplog.text
    assert model.config["stochastic_rounding"] is True
    assert tiny(precision=16, stochastic_rounding=False).config["stochastic_rounding"] is False


def test_an_epoch_of_pretraining_is_one_copy_of_the_text():
    settings = {"generated_data": True, "epochs": 2, "micro_batch_size": 2, "replicas": 2, "duplicate_factor": 4}
    assert tiny(task="squad", **settings).train_steps() == 2 * 1024 // 4
    assert tiny(**settings).train_steps() == 2 * 1024 // 4 // 4


@pytest.mark.parametrize("name", ["squad", "glue", "bert-tiny", "groupbert-tiny"])
def test_bundled_configs_plan(name):
    assert main(["plan", name, "--no-costs"]) == 0


def test_graphcores_configs_plan_unedited(shared_data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    files = sorted((shared_data / "graphcore-configs/bert/configs").glob("**/*.json"))
    refused = [file.name for file in files if main(["plan", str(file), "--no-costs"]) != 0]
    assert (len(files), refused) == (27, ["pretrain_tiny_groupbert_128.json"])
    text = "".join(capsys.readouterr())
    assert "global_batch_size 512 asks for a gradient_accumulation_count of 516" in text
    assert text.count('precision "16" computes in float32') == 1
    assert load_job(str(files[0])).model.config["conventions"] == "graphcore"


def test_reading_a_config_loads_no_tensorflow():
    script = "import sys, bert.model; bert.model.MODEL(bert.model.Config.parse(bert.model.KEYS, {}));"
    root = str(Path(__file__).resolve().parents[2])
    assert subprocess.call([sys.executable, "-c", script + "sys.exit('tensorflow' in sys.modules)"], cwd=root) == 0
