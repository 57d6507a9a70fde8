import json
import subprocess
import sys

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from pipestages.config.reader import find_config, parse_override, read_settings
from pipestages.errors import UserError
from pipestages.run import Config, Key, values

KEYS = (
    Key("rate", values.number(0), 0.1, aliases=("lr",)),
    Key("BN_span", values.integer(1), 1),
    Key("precision", values.text),
    Key("splits", values.list_of(values.text), []),
    Key("scales", values.mapping_of(values.integer(0), values.number())),
    Key("power", values.either(values.number(), values.list_of(values.number()))),
    Key("optimiser", values.choice("SGD", "momentum"), "SGD"),
)
CLEAN = {"rate": 1e-4, "BN_span": 10, "precision": "16.10", "validation": False, "splits": ["a", "b"]}


def read(tmp_path, content, name="config.yml", entry=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Config.parse(KEYS, read_settings(tmp_path / name, entry))


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.yml", "rate: 1e-4\nBN_span: 010\nprecision: 16.10\nvalidation: no\nsplits: [a, b]"),
        ("a.yml", "\ufeffLR: '0.0001'\r\n\r\nbn-span: 10.0\r\nprecision: '16.10'\r\nValidation: FALSE\r\nsplits: a, b"),
        ("a.yml", yaml.safe_dump(CLEAN).encode("utf-16")),
        ("a.JSON", "\ufeff" + json.dumps({**CLEAN, "seed": "", "init_checkpoint": None}, indent="\t")),
        ("a.yml", yaml.safe_dump({"only_entry": CLEAN})),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, name, content):
    config = read(tmp_path, content, name)
    assert config == Config.parse(KEYS, CLEAN)
    assert config.given == set(CLEAN)


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.yml", "optimizer: SGD", "Unknown key 'optimizer'. Did you mean 'optimiser'"),
        ("a.yml", "optimiser: adam", "expected one of SGD, momentum"),
        ("a.yml", "rate: 0,5", "rate is '0,5': expected a number"),
        ("a.yml", "rate: .nan", "expected a number"),
        ("a.yml", "rate: 1e999", "expected a number"),
        ("a.yml", "replicas: 0", "at least 1"),
        ("a.yml", "replicas: 1.5", "whole number"),
        ("a.yml", "replicas: 1e30", "64 bits"),
        ("a.json", '{"replicas": true}', "whole number"),
        ("a.yml", "pipeline_schedule: fastest", "Grouped, Interleaved"),
        ("a.yml", "seed: 1\nscales: {0: 1, 0.0: 2}", "keys all differ"),
        ("a.yml", "power: [1, x]", "for item 2, expected a number"),
        ("a.yml", "rate: 1\nlr: 2", "rate is 1.0 but lr is 2.0"),
        ("a.yml", "rate: 1\nrate: 2", "'rate' is given twice"),
        ("a.json", '{"rate": 1, "rate": 2}', "'rate' is given twice"),
        ("a.json", '{"rate": 1,\n"seed" 2}', "a.json, line 2"),
        ("a.yml", "rate: 1\n\tseed: 2", "a.yml, line 2"),
        ("a.yml", "rate: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a.yml", "rate: !!bool maybe", "cannot be read"),
        ("a.yml", "# nothing", "no settings"),
        ("a.yml", "- rate", "no settings"),
        ("a.yml", "a: {rate: 1}\nb: {rate: 2}", "--name: a, b"),
        ("a.yml", "a: &a [*a]", "nested more than 20"),
        pytest.param("a.json", "[" * 100000, "nested more than 20", id="deep"),
        pytest.param("a.yml", "#" * (2**20 + 1), "larger than the limit", id="large"),
    ],
)
@pytest.mark.usefixtures("no_finalizers")
def test_a_faulty_config_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content, name)


def test_aliases_cannot_expand_without_bound(tmp_path):
    lines = ["k0: &k0 {a: 1}"] + [f"k{n}: &k{n} {{<<: [{', '.join([f'*k{n - 1}'] * 9)}]}}" for n in range(1, 9)]
    with pytest.raises(UserError, match="more than 100,000 values"):
        read(tmp_path, "\n".join(lines))


def test_an_entry_merges_its_bases_and_the_later_one_wins(tmp_path):
    text = "a: &a {rate: 1, seed: 1, replicas: 1}\nb: &b {rate: 2}\nmine:\n  <<: *a\n  <<: *b\n  replicas: 3"
    config = read(tmp_path, text, entry="mine")
    assert (config["rate"], config["seed"], config["replicas"]) == (2, 1, 3)
    with pytest.raises(UserError, match="Did you mean 'mine'"):
        read(tmp_path, text, entry="mind")


def test_overrides_win_under_any_alias_and_can_unset():
    overrides = ["lr=3", "seed=", "precision=a: b # c", "splits=[x, y]", "scales={0: 1, 10: 2e1}", "BN_span=null"]
    config = Config.parse(KEYS, {"rate": 1, "seed": 5, "BN_span": 2}, *map(parse_override, overrides))
    assert [config[key] for key in ("rate", "seed", "precision", "splits", "scales", "BN_span")] == [
        3, 0, "a: b # c", ["x", "y"], {0: 1, 10: 20}, 1
    ]  # fmt: skip
    with pytest.raises(UserError, match="KEY=VALUE"):
        parse_override("seed")


def test_a_bundled_config_is_found_by_name_even_beside_a_folder_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "digits").mkdir()
    assert read_settings(find_config("digits"))["model"] == "resnet"
    with pytest.raises(UserError, match="Did you mean 'digits'"):
        find_config("digit")


@given(st.sampled_from([key.name for key in KEYS]), st.text("[]{}:,&*!'\"<-.e019a \n", max_size=12))
@example("rate", "{[1]: 2}")
def test_any_override_gives_a_json_value_or_a_user_error(name, text):
    try:
        config = Config.parse(KEYS, parse_override(f"{name}={text}"))
    except UserError:
        return
    json.dumps(dict(config), allow_nan=False)


@given(st.integers(0, 2**63 - 1), st.floats(allow_nan=False, allow_infinity=False))
def test_numbers_survive_being_text(whole, real):
    assert values.integer()(str(whole)) == whole
    assert values.number()(repr(real)) == real


def test_reading_a_config_loads_no_tensorflow():
    script = (
        "import sys, pipestages.config.mapping, pipestages.cli.main as cli; assert cli.main(['plan', 'absent']) == 2"
    )
    subprocess.run([sys.executable, "-c", script + "; assert 'tensorflow' not in sys.modules"], check=True)
