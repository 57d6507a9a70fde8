import json
import struct
import types

import numpy as np
import pytest

from pipestages.errors import UserError
from pipestages.run.storage import hub


@pytest.fixture
def model(tmp_path):
    pytest.importorskip("safetensors")
    hub.write_model(tmp_path, {"model_type": "bert"}, {"a": np.arange(6, dtype=np.float16).reshape(2, 3).T})
    return tmp_path


def test_paths_are_not_taken_for_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "saved.index").touch()
    assert hub.is_model("owner/model-1.5") and hub.is_model("model")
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

    def download(source, name):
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
