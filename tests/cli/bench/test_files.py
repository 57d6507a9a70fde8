import pytest

from pipestages.base.filesystem.files import bundled_configs
from pipestages.cli.bench.runs import Status, Timing
from pipestages.cli.main import main
from pipestages.run import Mode
from pipestages.schedule import PipelineSchedule
from tests.cli.bench.conftest import check_file


def test_a_mapping_sweeps_every_combination_and_a_table_its_rows(desk):
    runs = desk.write(
        "a: {sweep: {width: '1, 2', seed: [3, 4]}}\nb: {sweep: [[width, cuts], [5, [1, 2]], [6, null]]}"
    ).runs()
    assert list(runs)[:4] == [f"a/width={width},seed={seed}" for width in (1, 2) for seed in (3, 4)]
    assert list(runs)[4:] == ["b/width=5,cuts=[1,2]", "b/width=6,cuts=null"]
    assert [(run.config["width"], run.config["seed"], run.config["cuts"]) for run in runs.values()] == [
        *((width, seed, []) for width in (1, 2) for seed in (3, 4)),
        (5, 0, [1, 2]),
        (6, 0, []),
    ]


def test_each_layer_overrides_the_one_before(desk):
    (desk.folder / "sub").mkdir()
    (desk.folder / "sub" / "c.yml").write_text(
        "x: {model: 'tests.cli.bench.models:Paper', seed: 1, width: 1, replicas: 1,"
        " micro_batch_size: 1, max_to_keep: 1}"
    )
    desk.file = desk.folder / "sub" / "b.yml"
    desk.write(
        "a: {Mode: EVAL, repeats: 5, set: {replicas: 3, micro_batch_size: 3}, sweep: {micro_batch_size: 4}}",
        head="Defaults: {config: c.yml, name: x, repeats: 2, steps: 7, set: {width: 2, replicas: 2}}\n",
    )
    (run,) = desk.runs("max_to_keep=5", warmup_steps=0).values()
    assert [run.config[key] for key in ("seed", "width", "replicas", "micro_batch_size", "max_to_keep")] == [
        1,
        2,
        3,
        4,
        5,
    ]
    assert (run.mode, run.timing) == (Mode.EVAL, Timing(steps=7, warmup_steps=0, repeats=5))


def test_set_takes_a_key_out_of_a_sweep(desk):
    runs = desk.write("a: {sweep: {width: [1, 2], seed: [3, 4]}}").runs("WIDTH=9")
    assert {name: run.config["width"] for name, run in runs.items()} == {"a/seed=3": 9, "a/seed=4": 9}


@pytest.mark.parametrize("total, warmup_steps, steps", [(1, 0, 1), (2, 0, 1), (4, 1, 2), (100, 2, 97)])
def test_num_train_steps_is_the_whole_length_unless_steps_comes_later(desk, total, warmup_steps, steps):
    desk.write("a: {steps: 50}")
    assert desk.runs(f"num_train_steps={total}")["a"].timing == Timing(steps, warmup_steps)
    assert desk.runs(f"num_train_steps={total}", steps=9)["a"].timing == Timing(9)


def test_a_call_is_no_longer_than_the_timed_steps(desk):
    assert desk.write("a: {steps: 4, set: {device_iterations: 1000}}").runs()["a"].config["device_iterations"] == 4


def test_a_faulty_config_fails_its_own_run_only(desk, capsys):
    desk.write("a: {set: {widht: 1}}\nb: {config: nowhere.yml}\nc: {set: {fate: bug}}\nd: {}")
    assert [run.status for run in desk.runs().values()] == [Status.FAILED] * 3 + [Status.OK]
    assert desk.bench("--list") == 1
    out, err = capsys.readouterr()
    assert "Did you mean 'width'?\n  a" in out and "nowhere.yml is neither" in out and "KeyError: 'oops'" in out
    assert "3 of 4 runs failed" in err and not (desk.folder / "out").exists()


@pytest.mark.parametrize(
    "text, flags, message",
    [
        ("a: {repeat: 2}", (), "Did you mean 'repeats'?"),
        ("a: {width: 2}", (), "go under `set`"),
        ("a: {steps: 0}", (), "entry 'a': steps is '0'"),
        ("a: {mode: fly}", (), "one of train, eval, predict"),
        ("a: {set: [1]}", (), "expected a mapping of config keys"),
        ("a: {sweep: {width: []}}", (), "width has no values"),
        ("a: {sweep: [[width, seed], [1]]}", (), "row 2 has 1 values"),
        ("a: {sweep: [[width, Width], [1, 2]]}", (), "names that all differ"),
        ("a: {sweep: {width: [1, 1]}}", (), "a/width=1 twice"),
        ("a: {sweep: {" + ", ".join(f"k{n}: [1, 2]" for n in range(40)) + "}}", (), "limit of 1,000"),
        ("a: {steps: 1}\na: {steps: 2}", (), "given twice"),
        ("model: resnet", (), "'model' is not an entry"),
        ("", (), "has none"),
        ("small: {}", ("--name", "smal"), "Did you mean 'small'?"),
        ("a: {}", ("--repeats", "x"), "repeats is 'x'"),
        ("a: {}", ("--compare", "nowhere"), "Cannot read nowhere"),
    ],
)
def test_mistakes_are_named_before_anything_runs(desk, capsys, text, flags, message):
    assert desk.write(text).bench(*flags) == 2
    assert message in capsys.readouterr().err and not (desk.folder / "out").exists()


def test_name_picks_entries_and_runs(desk, capsys):
    desk.write("one: {}\ntwo: {sweep: {cuts: [[1], [2]]}}\nthree: {sweep: {width: [1, 2]}}")
    assert desk.bench("--list", "--name", "two/cuts=[2]", "--name", "TH*") == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()[1:]]
    assert names == ["two/cuts=[2]", "three/width=1", "three/width=2"]


@pytest.mark.parametrize("name", ["bert", "resnet", "schedules"])
def test_bundled_benchmarks_resolve(desk, name):
    assert main(["bench", name, "--list"]) == 0


def test_the_schedule_sweep_has_every_schedule():
    runs = check_file(bundled_configs() / "benchmarks" / "schedules.yml").values()
    assert {run.config["pipeline_schedule"] for run in runs} == {schedule.name for schedule in PipelineSchedule}
