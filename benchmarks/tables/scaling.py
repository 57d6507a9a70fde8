"""Shows that graph size, build time and peak memory do not grow with the number of micro-batches."""

import multiprocessing
import resource
import statistics
import time
from dataclasses import replace
from typing import Dict, List

from benchmarks.workloads import HALVES, WORKLOADS

COUNTS, WORKLOAD = (16, 2048), WORKLOADS["transformer-1x32"]
HEADER = [WORKLOAD.name.split("-")[0]] + [f"count {count:,}" for count in COUNTS] + ["ratio"]


def _probe(count: int, runs: bool) -> Dict[str, float]:
    from benchmarks.contenders import engine  # here, so that only the fresh process loads TensorFlow
    from benchmarks.models import tf_models  # here, so that only the fresh process loads TensorFlow
    from pipestages import Session
    from pipestages.tfcompat import tf

    with tf.Graph().as_default() as graph:
        model = tf_models.model(WORKLOAD, HALVES)
        start = time.process_time()
        initializer, op = engine.build(
            replace(WORKLOAD, count=count, schedule="Interleaved"), model, HALVES, expected_steps=1
        )
        figures = {"build time (CPU s)": time.process_time() - start}
        figures["graph size (nodes)"] = len(graph.get_operations())
        figures["graph size (kB)"] = graph.as_graph_def().ByteSize() / 1e3
        if runs:
            with Session() as session:
                session.run([tf.global_variables_initializer(), initializer])
                session.run(op)
            figures["peak memory (MB)"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return figures


def rows(rounds: int) -> List[List[str]]:
    """Medians over fresh processes, of which the first for each count also runs a step."""
    found: Dict[str, Dict[int, List[float]]] = {}
    for number in range(rounds):
        for count in COUNTS:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                for name, value in pool.apply(_probe, (count, number == 0)).items():
                    found.setdefault(name, {}).setdefault(count, []).append(value)
    medians = {name: [statistics.median(values[count]) for count in COUNTS] for name, values in found.items()}
    return [[name, f"{few:,.2f}", f"{many:,.2f}", f"{many / few:.2f}"] for name, (few, many) in medians.items()]
