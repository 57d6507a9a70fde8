"""What a cluster's workers send and hold. Bytes do not depend on the number of cores."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Dict, Iterator, List, Sequence

import psutil

from benchmarks.contenders.cluster_workers import Workers, peak_bytes
from benchmarks.network import Network
from benchmarks.workloads import DEVICES, WORKLOADS, Workload

PIPELINE, _BERT = "benchmarks.contenders.engine:prepare", "benchmarks.contenders.cluster_bert:prepare"
REPLICAS = (2, 4, 8)
TRAFFIC_HEADER = ["workload", "bytes per micro-batch", "minimum", "ratio"]
REPLICAS_HEADER = ["replicas", "a ring's MB", "busiest worker (MB)", "ratio", "with sliced state (MB)", "ratio"]
STATE_HEADER = ["replicas", "an r-th (MB)", "fullest replica (MB)", "ratio"]
LARGE_HEADER = ["run", "one process (MB)", "four workers, the chief first (MB)", "largest share"]
_MINI = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
_LARGE = {"hidden_size": 1792, "num_attention_heads": 28, "intermediate_size": 7168, "num_hidden_layers": 8}


def traffic_row(workload: Workload) -> List[str]:
    with on_hosts(PIPELINE, workload, DEVICES) as workers:
        moved = workers.bytes_of_a_step()[0].sum() / workload.count
    least = 3 * workload.data("inputs")[0].nbytes  # the activation, the target beside it, and the gradient
    return [workload.name, f"{moved:,.0f}", f"{least:,}", f"{moved / least:.3f}"]


def replicas_rows() -> Iterator[List[str]]:
    from benchmarks.contenders import cluster_bert  # here, since it loads TensorFlow

    weights = cluster_bert.sizes(_unstaged(4, 1, False, **_MINI))[0]
    for replicas in REPLICAS:
        ring, cells = 2 * (replicas - 1) / replicas * weights, []
        for sliced in (False, True):
            options = _unstaged(4, replicas, sliced, **_MINI)
            with on_hosts(_BERT, WORKLOADS["bert-mini-4x16"], replicas, **options) as workers:
                busiest = workers.bytes_of_a_step().max()
            cells += [f"{busiest / 1e6:.1f}", f"{busiest / ring:.3f}"]
        yield [str(replicas), f"{ring / 1e6:.1f}", *cells]


def state_rows() -> Iterator[List[str]]:
    from benchmarks.contenders import cluster_bert

    for replicas in REPLICAS:
        weights, fullest = cluster_bert.sizes(_unstaged(12, replicas, True))
        even = 2 * weights / replicas  # Adam's two moments
        yield [str(replicas), f"{even / 1e6:.1f}", f"{fullest / 1e6:.1f}", f"{fullest / even:.3f}"]


def large_rows() -> Iterator[List[str]]:
    from benchmarks.contenders.cluster_bert import OPTIONS

    stages = [["emb", "pos", "hid"], ["hid"] * 3, ["hid"] * 3, ["hid", "mlm", "nsp"]]
    config = dict(OPTIONS, **_LARGE, pipeline_stages=stages, generated_data=True, num_train_steps=4, validation=False)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "large.json").write_text(json.dumps(dict(config, max_to_keep=1)))
        for title, stop in [("train and save", ["--stop-after", "2"]), ("resume, train and save", [])]:
            train = ["train", f"{folder}/large.json", *stop, "--output"]
            alone = max(_peaks([*train, f"{folder}/alone"]))
            shared = _peaks(["launch", "--workers", "4", "--worker-timeout", "600", *train, f"{folder}/shared"])[1:]
            each = "; ".join(f"{peak / 1e6:,.0f}" for peak in shared)
            yield [title, f"{alone / 1e6:,.0f}", each, f"{max(shared) / alone:.2f}"]


@contextlib.contextmanager
def on_hosts(target: str, workload: Workload, count: int, delay: float = 0, **given: Any) -> Iterator[Workers]:
    with contextlib.ExitStack() as stack:
        folder, network = stack.enter_context(tempfile.TemporaryDirectory()), stack.enter_context(Network(count, delay))
        yield stack.enter_context(contextlib.closing(Workers(target, workload, count, Path(folder), network, **given)))


def _unstaged(layers: int, replicas: int, sliced: bool, **sizes: int) -> Dict[str, Any]:
    """BERT's keys for replicas that have one device each."""
    stages = [["emb", "pos"] + ["hid"] * layers, ["mlm", "nsp"]]
    layout = {"pipeline_stages": stages, "device_mapping": [0, 0], "replicated_tensor_sharding": sliced}
    return dict(layout, num_hidden_layers=layers, replicas=replicas, gradient_accumulation_count=2, **sizes)


def _peaks(arguments: Sequence[str]) -> List[int]:
    """Of the command, and then of each large process that it starts, in their order."""
    command = psutil.Popen([sys.executable, "-m", "pipestages", *arguments], stdout=subprocess.DEVNULL)
    peaks: Dict[int, int] = {}
    while command.poll() is None:
        for process in [command, *command.children(recursive=True)]:
            peaks[process.pid] = max(peaks.get(process.pid, 0), peak_bytes(process.pid))
        time.sleep(0.1)
    if command.returncode:
        raise RuntimeError(f"pipestages {' '.join(arguments)} failed.")
    return [peaks.pop(command.pid), *(peaks[pid] for pid in sorted(peaks) if peaks[pid] > 1e8)]
