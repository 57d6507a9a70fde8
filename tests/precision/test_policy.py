"""The policy object and its files."""

import dataclasses
import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipestages.errors import UserError
from pipestages.precision import PrecisionPolicy, config_value, op_lists
from pipestages.tfcompat import tf

POLICY = PrecisionPolicy("float16", ["MatMul", "Softmax"], [], fused_adam=False, dynamic_shapes=True)


def written(path, text):
    path.write_bytes(text.encode())
    return path


def test_a_policy_is_frozen_and_hashable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        POLICY.autocast = None
    assert {POLICY} == {dataclasses.replace(POLICY)}


def test_spellings_of_types_and_ops():
    assert PrecisionPolicy(tf.float16, ["softmax ", "MATMUL", "MatMul"], (), False, None, True) == POLICY
    assert PrecisionPolicy("BF16", ["AddV2", "cumsum"]).low_precision_ops == ("Add", "Cumsum")
    assert PrecisionPolicy.parse("float32") == PrecisionPolicy.parse(None) == PrecisionPolicy()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_epsilon_is_the_types_own(dtype):
    epsilon, kind = PrecisionPolicy(dtype).epsilon, tf.as_dtype(dtype).as_numpy_dtype
    assert (float(kind(1 + epsilon)), float(kind(1 + epsilon / 4))) == (1 + epsilon, 1)


def test_a_default_list_gives_way_to_the_other():
    assert "Softmax" not in PrecisionPolicy(low_precision_ops=["Softmax"]).float32_ops
    assert "MatMul" not in PrecisionPolicy(float32_ops=["MatMul"]).low_precision_ops


def test_every_built_in_name_is_an_op():
    assert op_lists._COMMON - {op_lists.family(name) for name in dir(tf.raw_ops)} <= {"Einsum"}


@pytest.mark.parametrize("name", ["policy.json", "policy.yml"])
@pytest.mark.parametrize("policy", [POLICY, PrecisionPolicy()])
def test_a_saved_policy_loads(tmp_path, name, policy):
    policy.save(tmp_path / name)
    assert PrecisionPolicy.load(tmp_path / name) == PrecisionPolicy.parse(str(tmp_path / name)) == policy


def test_op_lists_are_written_and_read_beside_the_policy(tmp_path):
    POLICY.save_op_lists(tmp_path / "low.txt", tmp_path / "wide.txt")
    assert (tmp_path / "low.txt").read_text() == "MatMul\nSoftmax\n"
    path = written(tmp_path / "p.yml", "low_precision_ops_file: low.txt\nfloat32_ops_file: wide.txt\n")
    assert PrecisionPolicy.load(path) == PrecisionPolicy(None, ["MatMul", "Softmax"], [])
    written(tmp_path / "low.txt", "\ufeff# mine\r\n\r\n matmul # fast\r\nConv2d\r\n")
    assert PrecisionPolicy.load(path).low_precision_ops == ("Conv2D", "MatMul")
    written(tmp_path / "low.txt", "MatMul\nConv2\n")
    with pytest.raises(UserError, match="low.txt, line 2: 'Conv2' is not a TensorFlow op. Did you mean 'Conv2D'"):
        PrecisionPolicy.load(path)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"autocast": "bfloat"}, "Did you mean 'bfloat16'"),
        ({"autocast": True}, "not bfloat16, float16 or float32"),
        ({"fused_adan": True}, "Did you mean 'fused_adam'"),
        ({"fused_adam": "perhaps"}, "fused_adam is 'perhaps'"),
        ({"float32_ops": ["Sofmax"]}, "float32_ops: 'Sofmax' is not a TensorFlow op"),
        ({"low_precision_ops": ["Add"], "float32_ops": ["AddV2"]}, "Both .* hold Add"),
        ({"autocast_bf16_ops": ["add"], "autocast_fp32_ops": ["add"]}, "Both .* hold add"),
        ({"use_fused_adam": True, "fused_adam": False}, "Two keys set fused_adam"),
        ({"use_torch_autocast": False, "autocast": "bfloat16"}, "Two keys set autocast"),
        ({"format_version": 2}, "Upgrade"),
        ("missing.json", "not bfloat16, float16, float32 or a policy's file"),
        (["bfloat16"], "a mapping or a file"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        PrecisionPolicy.parse(settings)


def test_a_gaudi_config_with_the_default_lists(tmp_path, caplog):
    content = {"use_fused_adam": True, "use_fused_clip_norm": True, "use_torch_autocast": True}
    written(tmp_path / "gaudi_config.json", json.dumps(dict(content, use_dynamic_shapes=True, optimum_version="1.7")))
    assert PrecisionPolicy.load(tmp_path) == PrecisionPolicy(
        "bfloat16",
        ["Add", "BatchMatMul", "BiasAdd", "Erf", "Erfc", "MatMul", "RealDiv", "Softmax", "Sub"],
        ["Gather", "LogSoftmax", "SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"],
        fused_adam=True,
        fused_clip_norm=True,
        dynamic_shapes=True,
    )
    assert "steer nothing: dropout, layer_norm." in caplog.text


def test_a_gaudi_config_with_lists_of_its_own(caplog):
    lists = {"autocast_bf16_ops": ["_convolution.deprecated", "linear", "cdist"], "autocast_fp32_ops": ["mm"]}
    policy = PrecisionPolicy.parse(dict(lists, use_torch_autocast=True))
    assert policy.low_precision_ops == ("BiasAdd", "Conv2D", "Conv3D", "DepthwiseConv2dNative")
    assert policy.float32_ops == ("MatMul",)
    assert "steer nothing: cdist." in caplog.text and "lead to MatMul" in caplog.text
    assert PrecisionPolicy.parse(dict(lists, use_torch_autocast=False)).autocast is None
    assert PrecisionPolicy.parse({"use_habana_mixed_precision": True, "hmp_is_verbose": False}).autocast == "bfloat16"


@pytest.mark.parametrize(
    "hmp, autocast, expected", [(True, False, "Add"), (False, True, "Sub"), (True, True, "Sub"), (False, False, None)]
)
def test_a_gaudi_config_with_the_keys_of_both_methods_follows_the_one_that_is_on(hmp, autocast, expected):
    settings = {"use_habana_mixed_precision": hmp, "hmp_bf16_ops": ["add"], "hmp_fp32_ops": ["sub"]}
    settings.update(use_torch_autocast=autocast, autocast_bf16_ops=["sub"], autocast_fp32_ops=["add"])
    policy = PrecisionPolicy.parse(settings)
    assert (policy.autocast and policy.low_precision_ops) == (expected and (expected,))


_VALUES = st.none() | st.booleans() | st.integers() | st.sampled_from(["bf16", "yes", "", "matmul", "add, mm", "\0"])
_KEYS = st.sampled_from([*POLICY.as_dict(), "use_torch_autocast", "autocast_bf16_ops", "float32_ops_file", 3])


@given(st.dictionaries(_KEYS, _VALUES | st.lists(_VALUES, max_size=2), max_size=3))
def test_any_settings_are_refused_or_survive_json(settings):
    try:
        value = config_value(settings)
    except UserError:
        return
    assert config_value(json.loads(json.dumps(value))) == value


def test_reading_a_policy_loads_no_tensorflow():
    script = (
        "import sys; from pipestages import PrecisionPolicy\n"
        "PrecisionPolicy.parse({'use_torch_autocast': True}); sys.exit('tensorflow' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
