"""One contender's process. It builds its step, then runs as many as each line of its input asks for."""

import importlib
import json
import os
import sys

from benchmarks.workloads import WORKLOADS


def main() -> None:
    target, workload, *arguments = sys.argv[1:]
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what libraries print must not pass for a reply
    module, function = target.split(":")
    step = getattr(importlib.import_module(module), function)(WORKLOADS[workload], *map(json.loads, arguments))
    for line in sys.stdin:
        print(json.dumps([step() for _ in range(int(line))]), file=replies)


if __name__ == "__main__":
    main()
