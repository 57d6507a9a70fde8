import json
import struct
import types

import numpy as np
import pytest

from pipestages.base.filesystem.paths import as_path
from pipestages.errors import UserError
from pipestages.run import Mode
from pipestages.run.job import load_model
from pipestages.run.storage import hub
from tests.places import address


@pytest.fixture
def model(tmp_path):
    pytest.importorskip("safetensors")
    hub.write_model(tmp_path, {"model_type": "bert"}, {"a": np.arange(6, dtype=np.float16).reshape(2, 3).T})
    return tmp_path


def test_paths_are_not_taken_for_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "saved.index").touch()
    assert hub.is_model("owner/model-1.5") and hub.is_model("model") and hub.is_model("owner/model@refs/pr/1")
    for path in ("runs", "runs/typo", "saved", "./a/b", "/a/b", "a/b/c", "a/model.ckpt-9", "a/b/"):
        assert not hub.is_model(path), path
    (tmp_path / "runs" / "config.json").touch()
    assert hub.is_model("runs")


def test_a_written_model_reads_back(model):
    assert hub.read_config(str(model)) == {"model_type": "bert"}
    np.testing.assert_array_equal(hub.read_weights(str(model))["a"], [[0, 3], [1, 4], [2, 5]])
    assert hub.find_file(str(model), "vocab.txt") is None


def test_shards_and_bfloat16(model):
    (model / hub.WEIGHTS).rename(model / "1.safetensors")
    header = json.dumps({"b": {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]}}).encode()
    (model / "2.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + struct.pack("<HH", 0x3FC0, 0xC000))
    index = model / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}))
    tensors = hub.read_weights(str(model))
    assert sorted(tensors) == ["a", "b"] and tensors["b"].tolist() == [1.5, -2]
    index.write_text(json.dumps({"weight_map": {"a": f"../{model.name}/1.safetensors"}}))
    with pytest.raises(UserError, match="not one of the model's files"):
        hub.read_weights(str(model))


def test_the_config_may_name_the_weights_but_an_adapter_is_refused(model):
    (model / hub.WEIGHTS).rename(model / "other.safetensors")
    (model / hub.CONFIG).write_text(json.dumps({"transformers_weights": "other.safetensors"}))
    assert list(hub.read_weights(str(model))) == ["a"]
    (model / "adapter_config.json").write_text("{}")
    with pytest.raises(UserError, match="Merge the adapter"):
        hub.read_weights(str(model))


@pytest.mark.parametrize("kind", ["local", "file", "ram"])
def test_a_model_is_read_from_any_place(model, kind):
    folder = address(kind, model)
    hub.write_model(as_path(folder), {"model_type": "bert"}, {"a": np.ones(2)})
    assert hub.is_model(folder) and hub.read_weights(folder)["a"].tolist() == [1, 1]


def test_a_run_records_the_commit_of_a_revision_and_stays_with_it(tmp_path, monkeypatch):
    client = pytest.importorskip("huggingface_hub")
    pytest.importorskip("tokenizers")
    old, new = "a" * 40, "b" * 40
    for commit, words in ((old, "x y"), (new, "y x")):
        (tmp_path / commit).mkdir()
        (tmp_path / commit / hub.CONFIG).write_text("{}")
        (tmp_path / commit / "vocab.txt").write_text("\n".join(f"{words} [UNK] [CLS] [SEP]".split()))
    (tmp_path / "dev.tsv").write_text("x\t1\n")

    def download(model, name, revision):
        path = tmp_path / {None: new, "v1": old}.get(revision, revision) / name
        if not path.exists():
            raise client.errors.EntryNotFoundError(name)
        return str(path)

    def id_of_x(model):
        return model._task.source(Mode.EVAL).arrays()["input_ids"][0, 1]

    monkeypatch.setattr(client, "hf_hub_download", download)
    settings = {"model": "bert", "task_name": "sst2", "data_dir": str(tmp_path)}
    tagged = load_model(settings, {"vocab_file": "owner/moving@v1"})
    assert (tagged.config["hub_commits"], id_of_x(tagged)) == ({"owner/moving@v1": old}, 0)
    latest = load_model(settings, {"init_checkpoint": "owner/moving"})
    assert (latest.config["hub_commits"], id_of_x(latest)) == ({"owner/moving": new}, 1)
    latest.config = latest.config.replace(**latest.kept_settings({"hub_commits": {"owner/moving": old}}))
    assert id_of_x(latest) == 0
    with pytest.raises(UserError, match="owner/moving@typo is neither"):
        load_model(settings, {"init_checkpoint": "owner/moving@typo"})


def test_damaged_files_are_named(model):
    (model / hub.WEIGHTS).write_bytes((model / hub.WEIGHTS).read_bytes()[:-1])
    with pytest.raises(UserError, match="model.safetensors is truncated"):
        hub.read_weights(str(model))
    (model / hub.WEIGHTS).rename(model / "pytorch_model.bin")
    with pytest.raises(UserError, match="never read"):
        hub.read_weights(str(model))
    (model / hub.CONFIG).write_text('{"a": ')
    with pytest.raises(UserError, match="config.json is not valid JSON"):
        hub.read_config(str(model))


def test_a_failed_download_is_not_an_absent_file(monkeypatch):
    client, errors = pytest.importorskip("huggingface_hub"), pytest.importorskip("huggingface_hub.errors")

    def download(source, name, revision):
        if name == "absent":
            raise errors.EntryNotFoundError("absent")
        cause = OSError()
        cause.response = types.SimpleNamespace(status_code=404 if name == "absent from a mirror" else 503)
        raise errors.LocalEntryNotFoundError("no network") from cause

    monkeypatch.setattr(client, "hf_hub_download", download)
    assert hub.find_file("owner/model", "absent") is None
    assert hub.find_file("owner/model", "absent from a mirror") is None
    with pytest.raises(UserError, match="could not be fetched: no network"):
        hub.find_file("owner/model", "vocab.txt")
