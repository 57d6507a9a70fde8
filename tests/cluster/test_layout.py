"""Reading TF_CONFIG, Slurm's variables and the options. No server starts here, and no address is contacted."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipestages.cli.launch.shares import share
from pipestages.cluster.layout import read_layout
from pipestages.cluster.options import ClusterOptions
from pipestages.cluster.ports import is_loopback
from pipestages.errors import UserError


def tf_config(kind="worker", index=0, **jobs):
    return json.dumps({"cluster": jobs, "task": {"type": kind, "index": index}, "environment": "cloud"})


def test_the_chief_comes_first_however_tf_config_is_written(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", " " + tf_config("Worker", "1", Worker=["B:2 ", "[::1]:3"], chief=["a:1"]) + "\r\n")
    layout = read_layout()
    assert [task.address for task in layout.tasks] == ["a:1", "b:2", "[::1]:3"]
    assert (layout.own, layout.own.name) == (layout.tasks[2], "/job:worker/replica:0/task:1")
    assert [task.job for task in layout.tasks] == ["chief", "worker", "worker"] and layout.own.endpoint == ("::1", 3)


@pytest.mark.parametrize("text", ["", " ", "{}", "{ }", '{"environment": "local"}', tf_config(worker=["a:1"])])
def test_a_process_without_company_is_alone(monkeypatch, text):
    monkeypatch.setenv("TF_CONFIG", text)
    assert read_layout() is None


@pytest.mark.parametrize(
    "text, message",
    [
        ("{'cluster': 1}", "cannot be read .*column 2.*It looks like"),
        ("[]", "cannot be read"),
        ("[" * 100000, "cannot be read"),
        ('{"Cluster": {"worker": ["a:1", "b:1"]}}', "Did you mean 'cluster'"),
        (tf_config(worker="a:1"), "cannot be read"),
        (tf_config(worker=["a:1", 2]), "cannot be read"),
        (tf_config(index="one", worker=["a:1", "b:1"]), "cannot be read"),
        (tf_config(workers=["a:1", "b:1"]), "Did you mean 'worker'"),
        (tf_config(worker=["a:1"], ps=["b:1"]), "the job 'ps'"),
        (tf_config(worker=["a:1", "b"]), "'b' for worker 1. Write it as HOST:PORT"),
        (tf_config(worker=["a:1", "b:70000"]), "HOST:PORT"),
        (tf_config(worker=["a:1", "a:1"]), "one address to worker 0 .* and worker 1"),
        (tf_config(index=2, worker=["a:1", "b:1"]), "the index 2, but its cluster has 2 of type worker"),
        (tf_config("evaluator", worker=["a:1", "b:1"]), "the type evaluator"),
        (tf_config("evaluator", worker=["a:1"]), "the type evaluator"),
    ],
    ids=lambda value: value[:30],
)
@pytest.mark.usefixtures("no_finalizers")
def test_a_faulty_tf_config_is_explained(monkeypatch, text, message):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(UserError, match=message):
        read_layout()


def test_slurm_tasks_agree_and_each_has_its_own_node_also_where_names_sort_otherwise(monkeypatch, slurm):
    layouts = []
    for node, task in [("node9", 0), ("node9", 1), ("node10", 0), ("node10", 1)]:
        for name, value in slurm(["node9", "node10"], 2, node, task).items():
            monkeypatch.setenv(name, value)
        layouts.append(read_layout())
        assert layouts[-1].own.host == node and layouts[-1].tasks == layouts[0].tasks
    assert {layout.own for layout in layouts} == set(layouts[0].tasks) and len(layouts[0].tasks) == 4
    monkeypatch.delenv("SLURM_PROCID")
    with pytest.raises(UserError, match="SLURM_PROCID"):
        read_layout()
    monkeypatch.setenv("TF_CONFIG", "{}")
    assert read_layout() is None


def test_an_option_comes_from_the_call_or_the_environment_or_its_default(monkeypatch):
    assert ClusterOptions.resolve() == ClusterOptions(30, 30, False)
    monkeypatch.setenv("PIPESTAGES_WORKER_TIMEOUT", " 1e2 ")
    monkeypatch.setenv("PIPESTAGES_TRUSTED_NETWORK", "Yes")
    assert ClusterOptions.resolve() == ClusterOptions(100, 100, True)
    assert ClusterOptions.resolve(start_timeout=5, trusted_network=False) == ClusterOptions(100, 5, False)
    monkeypatch.setenv("PIPESTAGES_WORKER_TIMEOUT", "0")
    with pytest.raises(UserError, match="PIPESTAGES_WORKER_TIMEOUT is '0': expected a number from 1"):
        ClusterOptions.resolve()


def test_only_loopback_addresses_count_as_this_machine():
    assert all(map(is_loopback, ["localhost", "127.0.0.2", "[::1]", "::ffff:127.0.0.1"]))
    assert not any(map(is_loopback, ["localhost.example", "0.0.0.0", "192.0.2.1", "::ffff:192.0.2.1"]))


@given(st.integers(0, 40), st.integers(1, 12))
def test_shares_are_disjoint_complete_and_even(count, workers):
    shares = [share(range(count), index, workers) for index in range(workers)]
    if count < workers:
        assert shares == [None] * workers
    else:
        assert [item for part in shares for item in part] == list(range(count))
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
