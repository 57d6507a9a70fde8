"""`python -m benchmarks.bert_costs`: BERT's time to its first step, and the memory that recomputation saves.

Each figure comes from a fresh process that pre-trains 12 layers on generated data, with dropout and AdamW.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Callable, Dict, Mapping

Figures = Dict[str, float]

BASE = {
    "pipeline_stages": [["emb", "pos"], ["hid"] * 4, ["hid"] * 4, ["hid"] * 4, ["mlm", "nsp"]],
    "device_mapping": [0, 1, 2, 3, 0],
    "gradient_accumulation_count": 2,  # The graph is the same for any count, so the step itself can be short.
}
# Narrow, and with a short vocabulary, so that the weights' gradients are little beside the activations.
NARROW = {
    "hidden_size": 128,
    "num_attention_heads": 2,
    "intermediate_size": 512,
    "vocab_size": 1000,
    "shards": 4,
    "micro_batch_size": 4,
    "gradient_accumulation_count": 16,
}
# Each tensor of 16 kB or more is mapped when it is made and unmapped when it dies, so resident memory follows them.
_EXACT_ALLOCATOR = {"TF_ONEDNN_USE_SYSTEM_ALLOCATOR": "1", "MALLOC_MMAP_THRESHOLD_": str(16 << 10)}


def _build(settings: Mapping[str, Any]) -> Callable[[], Any]:
    """The training step, in a session whose variables are initialised."""
    import bert.data
    import pipestages as ps
    from pipestages.tfcompat import tf

    opts = {"model": "bert", "vocab_size": 30522, "micro_batch_size": 1, **settings}
    examples = bert.data.generated("pretraining", bert.data.Shape(vocab_size=opts["vocab_size"]), count=64)
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        infeed, outfeed = ps.InfeedQueue(examples.train_data(opts["micro_batch_size"])), ps.OutfeedQueue()
        with tf.control_dependencies([bert.build_network(infeed, outfeed, opts=opts, learning_rate=1e-4)]):
            losses = outfeed.dequeue()[0]
        session = ps.Session()
        session.run([tf.global_variables_initializer(), infeed.initializer])
    return lambda: session.run(losses)


def _probe_times(settings: Mapping[str, Any]) -> Figures:
    import pipestages.tfcompat  # noqa: F401

    times = {"TensorFlow is imported": time.time()}
    step = _build(settings)
    times["the graph is built, and its variables are initialised"] = time.time()
    for name in ("first", "second"):
        step()
        times[f"the {name} step has ended"] = time.time()
    return times


def _probe_memory(settings: Mapping[str, Any]) -> Figures:
    """How far resident memory rises during a step. Weights, moments and accumulators are there before it."""

    def megabytes(name: str) -> float:
        return int(re.findall(name + r":\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6

    step = _build(settings)
    step()
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    resting = megabytes("VmRSS")
    (loss,) = step()
    return {"rise": megabytes("VmHWM") - resting, "loss": float(loss) / settings["gradient_accumulation_count"]}


def _in_fresh_process(probe: Callable[..., Figures], settings: Mapping[str, Any], **variables: str) -> Figures:
    script = f"import json, sys; from benchmarks.bert_costs import {probe.__name__} as probe; "
    result = subprocess.run(
        [sys.executable, "-c", script + "print(json.dumps(probe(json.loads(sys.argv[1]))))", json.dumps(settings)],
        cwd=Path(__file__).resolve().parents[1],
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    if result.returncode:
        raise RuntimeError(f"The measurement failed:\n{result.stderr.decode()[-3000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def print_start() -> None:
    start = time.time()
    times = _in_fresh_process(_probe_times, BASE)
    *_, first, second = times.values()
    # A session optimises the graph and makes its kernels inside the first run, so that time has to be counted too.
    times["**ready: the end of the first step, less the length of the second**"] = first - (second - first)
    print("| BERT-base, five stages on four devices | seconds from the start of the process |\n| --- | --- |")
    for event, moment in sorted(times.items(), key=lambda entry: entry[1]):
        print(f"| {event} | {moment - start:.1f} |")
    print(flush=True)


def print_memory() -> None:
    print("| 12 layers of width 128, four stages, 16 micro-batches of 4 x 128 tokens | peak MB | share | loss |")
    print("| --- | --- | --- | --- |")
    rises = []
    for schedule, recomputes in (("GPipe", False), ("GPipe", True), ("Interleaved", True)):
        settings = {**NARROW, "pipeline_schedule": schedule, "enable_recomputation": recomputes}
        found = _in_fresh_process(_probe_memory, settings, **_EXACT_ALLOCATOR)
        rises.append(found["rise"])
        title = f"{schedule}, {'with' if recomputes else 'without'} recomputation"
        print(f"| {title} | {rises[-1]:,.0f} | {rises[-1] / rises[0]:.3f} | {found['loss']:.6f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bert_costs", description=__doc__)
    parser.add_argument("--only", choices=["start", "memory"], help="memory is measured on Linux alone")
    only = parser.parse_args().only
    if only != "memory":
        print_start()
    if only != "start":
        print_memory()


if __name__ == "__main__":
    main()
