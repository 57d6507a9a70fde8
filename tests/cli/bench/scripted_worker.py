"""Stands in for the worker. It notes its visit, and then meets its config's `fate` or reports the next of `speeds`."""

import json
import os
import signal
import sys
import time

with open(sys.argv[1]) as file:
    request = json.load(file)
config = {key: value for layer in request["layers"] for key, value in layer.items()}
with open("visits", "a+") as visits:
    visits.write(f"{config.get('width')} {os.getpid()}\n")
    visits.seek(0)
    repeat = [line.split()[0] for line in visits].count(str(config.get("width"))) - 1

fate = config.get("fate")
if fate == "killed" or (fate == "killed later" and repeat):
    os.kill(os.getpid(), signal.SIGKILL)
if fate == "silent":
    sys.exit(0)
if fate == "interrupts":
    os.kill(os.getppid(), signal.SIGTERM)
if fate in ("hangs", "interrupts"):
    time.sleep(600)

speeds = config.get("speeds", [100])
measurement = {
    "samples_per_second": float(speeds[repeat % len(speeds)]),
    "global_batch_size": 1,
    "steps": request["steps"],
    "compile_seconds": 2.0,
    "warmup_seconds": 0.5,
    "call_seconds": [(repeat * request["steps"] + step + 1) / 1000 for step in range(request["steps"])],
    "peak_memory_bytes": (100 + repeat) * 2**20,
    "metrics": {"loss": -0.25},
    "backend": "engine",
    "tensorflow": "0",
}
with open(sys.argv[2], "w") as file:
    json.dump({"measurement": measurement, "warnings": ["A notice from the worker."]}, file)
