"""The command, with real processes that play a script in place of a model."""

import json
import os

import pytest

from pipestages.cli.bench.chart import draw_chart
from pipestages.run.storage import folder


def test_repeats_are_interleaved_each_in_its_own_process(scripted):
    assert scripted.write("a: {sweep: {width: [1, 2]}}\nb: {set: {width: 3}, repeats: 1}").bench() == 0
    widths, processes = zip(*scripted.visits())
    assert widths == (1, 2, 3, 1, 2, 1, 2) and len({os.getpid(), *processes}) == 8


def test_figures_agree_in_the_table_the_json_and_the_csv(scripted, capsys):
    scripted.write(
        "a: {mode: predict, steps: 100, set: {width: 1, speeds: [10, 60, 20]}}\nb: {repeats: 1, set: {width: 2}}"
    )
    assert scripted.bench() == 0
    results, (a, b) = scripted.results(), scripted.records().values()
    assert (results["format_version"], results["finished"]) == (1, True)
    assert (a["samples_per_second"], a["peak_memory_bytes"], a["compile_seconds"]) == (20, 102 * 2**20, 2)
    assert a["spread"] == pytest.approx({"min": 10, "max": 60, "stdev": 700**0.5})
    assert a["latency_ms"] == pytest.approx(
        {"mean": 150.5, "p50": 150, "p90": 270, "p99": 297, "p99.9": 300, "max": 300}
    )
    assert b["spread"] is None and b["latency_ms"] is None
    row = scripted.rows()[0]
    assert [float(row[key]) for key in ("samples_per_second", "spread.max", "metrics.loss")] == [20, 60, -0.25]
    out, err = capsys.readouterr()
    assert "a 1 20.0 10.0 to 60.0 150 297 300 2.00 102 -0.25" in " ".join(out.split())
    assert err.count("A notice from the worker.") == 1


def test_a_failing_run_has_no_figures_and_the_others_go_on(scripted, capsys):
    scripted.write(
        "killed: {set: {width: 1, fate: killed}}\nlater: {set: {width: 2, fate: killed later}}\n"
        "silent: {set: {width: 3, fate: silent}}\nhangs: {set: {width: 4, fate: hangs}, timeout: 0.1}\n"
        "wrong: {set: {width: 0}}\ngood: {set: {width: 5}}"
    )
    assert scripted.bench("--repeats", "2") == 1
    *failed, good = scripted.records().values()
    for record, reason in zip(failed, ["SIGKILL", "SIGKILL", "no result", "timeout of 0.1", "width is '0'"]):
        assert record["status"] == "failed" and reason in record["reason"] and "samples_per_second" not in record
    assert len(good["repeats"]) == 2 and [width for width, _ in scripted.visits()].count(1) == 1
    assert "5 of 6 runs failed" in capsys.readouterr().err


def test_a_signal_ends_the_worker_and_keeps_what_was_measured(scripted):
    assert scripted.write("a: {set: {width: 1}}\nb: {set: {width: 2, fate: interrupts}}").bench() == 143
    assert [record["status"] for record in scripted.records().values()] == ["ok", "pending"]
    assert not scripted.results()["finished"]
    with pytest.raises(ProcessLookupError):
        os.kill(scripted.visits()[-1][1], 0)


def test_compare_gives_ratios_and_names_what_differs(scripted, capsys):
    text = (
        "a: {repeats: 2, set: {width: 1, cuts: [1], speeds: %s}}\nb: {repeats: 2, set: {width: 2, speeds: [8, 12]}}\n"
    )
    assert scripted.write(text % "[9, 11]").bench(output="old") == 0
    assert scripted.write(text % "[29, 31]" + "new: {repeats: 1}").bench("--compare", "old") == 0
    a, b, new = (record["comparison"] for record in scripted.records().values())
    assert (a["samples_per_second"], a["within_spread"], a["changed_keys"]) == (3, False, ["speeds"])
    assert (b["samples_per_second"], b["within_spread"], b["changed_keys"], new) == (1, True, [], None)
    out = capsys.readouterr().out
    assert "3.00x " in out and "1.00x~" in out and "a differs from the earlier run in speeds" in out


@pytest.mark.parametrize(
    "content, message",
    [
        ([], "not an intact"),
        ({"command": "train", "format_version": 1}, "not an intact"),
        ({"command": "bench", "format_version": 2}, "format version 2"),
        ({"command": "bench", "format_version": 1, "runs": [{"name": "a", "status": "ok"}]}, "not an intact"),
    ],
)
def test_compare_refuses_other_files_before_running(scripted, capsys, content, message):
    (scripted.folder / "old.json").write_text(json.dumps(content))
    assert scripted.write("a: {}").bench("--compare", "old.json") == 2
    assert message in capsys.readouterr().err and not (scripted.folder / "visits").exists()


def test_results_are_not_overwritten_unasked(scripted, capsys):
    scripted.write("a: {repeats: 1}")
    assert [scripted.bench(output=None) for _ in range(2)] == [0, 0]
    assert sorted(path.name for path in scripted.folder.glob("runs/*")) == ["bench-b", "bench-b-2"]
    before = scripted.results("runs/bench-b")
    assert scripted.write("c: {repeats: 1}").bench(output="runs/bench-b") == 2
    assert "--overwrite" in capsys.readouterr().err and scripted.results("runs/bench-b") == before
    assert scripted.bench("--overwrite", output="runs/bench-b") == 0
    assert [path.name for path in scripted.folder.glob("runs/bench-b/logs/*")] == ["1-c.log"]

    folder.write_json(scripted.folder / "results.json", {"command": "train"})
    assert scripted.bench("--overwrite", output=".") == 2 and scripted.results(".")["command"] == "train"


def test_names_stay_text(scripted, capsys):
    scripted.write('"=1+1": {description: "@x;=y"}\n"../\\e[2J$\\\\x$": {}\n"-c": {set: {width: 0}}')
    assert scripted.bench("--repeats", "1") == 1
    first, _, last = scripted.rows()
    assert (first["name"], first["description"], last["name"]) == ("'=1+1", "'@x;'=y", "'-c")
    assert "\x1b" not in capsys.readouterr().out and len(list(scripted.folder.glob("out/logs/*.log"))) == 2

    pytest.importorskip("matplotlib")
    draw_chart(scripted.folder / "chart.png", "$\\x$", scripted.results()["runs"])  # `\x` is no valid formula
    assert (scripted.folder / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_set_that_breaks_every_run_is_a_mistake_in_the_arguments(scripted, capsys):
    assert scripted.write("a: {}\nb: {}").bench("--set", "widht=2") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "Did you mean 'width'?" in line and not (scripted.folder / "out").exists()
    assert scripted.write("a: {set: {widht: 2}}").bench("--set", "seed=2") == 1
