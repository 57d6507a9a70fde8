import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipestages.cli.bench.files.shell_words import Command, parse_command
from pipestages.cli.bench.runs import Status, Timing
from pipestages.errors import UserError
from pipestages.run import Mode
from tests.cli.bench.conftest import check_file

TRAIN = "python3 train.py --dataset digits"


@pytest.fixture(autouse=True)
def no_data(monkeypatch):
    monkeypatch.delenv("DATASETS_DIR", raising=False)


def entry(desk, cmd, *overrides, **keys):
    return list(
        desk.write(json.dumps({"anchors": {"env": {}}, "a": {"cmd": cmd, **keys}}), head="").runs(*overrides).values()
    )


def test_a_command_comes_apart():
    launcher = 'poprun -vv --mpi-local-args=" -x A --num-replicas 9" --num-replicas={n}'
    text = launcher + '\n /bin/python3 x/train.py --a-b -1 --c --d "" --e 1 2'
    assert parse_command(text, {"n": "4"}) == Command(
        "train.py", {"a_b": "-1", "c": True, "d": "", "e": ["1", "2"]}, "4"
    )


@given(st.text(" \"'{}-=$\\\nan1"))
def test_any_text_is_read_or_refused(text):
    try:
        assert parse_command(f"python train.py {text}", {"n": "1"}).script == "train.py"
    except UserError as error:
        assert str(error).endswith(".")


@given(st.text(" \"'=\\*/an1"))
def test_a_quoted_value_arrives_unchanged(value):
    assert parse_command(f"python train.py --key={shlex.quote(value)}", {}).flags == {"key": value}


def test_flags_override_the_config_and_the_launcher_overrides_the_flags(desk):
    (desk.folder / "training" / "data").mkdir(parents=True)
    (desk.folder / "training" / "configs.yml").write_text("small: {dataset: mnist, seed: 1, replicas: 2, epochs: 3}")
    flags = "--config small --seed {seed} --replicas 3 --no-validation --iterations 4 --wandb --data-dir data/x"
    runs = entry(
        desk, f"poprun --num-replicas 4 python train.py {flags}", location="training", parameters={"seed": "5,6"}
    )
    assert [(run.name, run.config["seed"]) for run in runs] == [("a/seed=5", 5), ("a/seed=6", 6)]
    assert [runs[0].config[key] for key in ("model", "replicas", "validation", "epochs")] == ["resnet", 4, False, 3]
    assert runs[0].config["data_dir"] == str(desk.folder / "training" / "data" / "x")
    assert runs[0].timing == Timing(steps=2, warmup_steps=1)


@pytest.mark.parametrize("flags, mode", [("--do-predict --do-training", Mode.TRAIN), ("--do-predict", Mode.PREDICT)])
def test_berts_flags_choose_the_mode_and_its_conventions_stay(desk, flags, mode):
    (desk.folder / "c.json").write_text('{"task": "SQuAD"}')
    (run,) = entry(desk, f"python run_squad.py --config c.json --no-outlining {flags}")
    assert (run.mode, run.config["conventions"], run.config["no_outlining"]) == (mode, "graphcore", True)


@pytest.mark.parametrize(
    "cmd, reason",
    [
        (f"{TRAIN}; touch touched", "`;`, which needs a shell"),
        (f"{TRAIN} --seed $(touch touched)", "`$(`, which needs a shell"),
        (f"{TRAIN} > touched", "needs a shell"),
        ("touch touched", "does not start a Python script"),
        (f"env A=1 {TRAIN}", "starts with 'env'"),
        ("python3 main.py", "no counterpart of main.py"),
        (f"{TRAIN} --model this:s", "would import a module"),
        (f"{TRAIN} --model resnext --cardinality 2", "'resnext' is not supported"),
        (f"{TRAIN} --colour red", "Unknown key 'colour'"),
        (f"{TRAIN} --seed {{s}}", "{s}, which is not among its parameters"),
        (f"{TRAIN} --seed '1", "no closing quotation"),
        (TRAIN + " -x" * 10_000, "longer than the limit"),
        ("python run_squad.py --config absent.json", "absent.json, is not in"),
        ("python train.py --dataset mnist --data-dir $DATASETS_DIR/a", "$DATASETS_DIR is not set"),
    ],
)
def test_what_cannot_be_translated_is_skipped_with_the_reason(desk, capsys, cmd, reason):
    (run,) = entry(desk, cmd)
    assert run.status is Status.SKIPPED and reason in run.reason
    assert desk.bench() == 2 and reason in capsys.readouterr().out
    assert [path.name for path in desk.folder.iterdir()] == ["b.yml"]


def test_a_mistake_in_set_is_a_failure_and_no_skip(desk):
    assert entry(desk, TRAIN, "sed=1")[0].status is Status.FAILED


def test_runs_that_set_makes_alike_are_measured_once(desk):
    runs = entry(desk, TRAIN + " --micro-batch-size {b}", "micro_batch_size=2", parameters={"b": "8,16"})
    assert [run.status for run in runs] == [Status.OK, Status.SKIPPED]


def test_skipped_runs_are_no_failure(scripted, capsys):
    scripted.write(f"a: {{cmd: {TRAIN} --wandb}}\na: {{cmd: python main.py}}\nours: {{config: digits}}", head="")
    assert scripted.bench("--repeats", "1") == 0
    statuses = {name: record["status"] for name, record in scripted.records().items()}
    assert statuses == {"a": "ok", "a#2": "skipped", "ours": "skipped"}
    assert "no effect here: --wandb." in capsys.readouterr().err


def test_graphcores_cnn_file(shared_data):
    runs = check_file(shared_data / "graphcore-configs/cnns/benchmarks.yml", "generated_data=true")
    for name, run in runs.items():
        assert (run.status is Status.OK) == (name.startswith("tf1_resnet50") and "serving" not in name), run.reason
    run = runs["tf1_resnet50_infer_gen_pod4/batchsize=80,replicas=4"]
    assert (run.mode, run.config["micro_batch_size"], run.config["replicas"]) == (Mode.EVAL, 80, 4)


def test_graphcores_bert_file_shrinks(shared_data):
    small = "generated_data=true init_checkpoint= num_hidden_layers=2 pipeline_stages= device_mapping= replicas=1"
    runs = check_file(shared_data / "graphcore-configs/bert/benchmarks.yml", *small.split())
    for run in runs.values():
        assert run.config["num_hidden_layers"] == 2 if run.status is Status.OK else ".json, is not in" in run.reason
    assert runs["tf1_bert_large_pretrain_real_pod16/config=configs/pretrain_large_384_phase2.json"].timing.steps == 2
    assert sum(run.status is Status.OK for run in runs.values()) == 15
