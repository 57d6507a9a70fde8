"""`pipestages launch`, whose workers are forks of the launcher, so that no restart has to load TensorFlow again.

Worker N leaves its process id in the file `workerN`.
"""

import json
import logging
import os
import subprocess
import sys
import traceback
import types
from pathlib import Path

from pipestages.cli.launch import group
from pipestages.cli.main import main


def start(command, preexec_fn, **options):
    def become_worker():
        try:
            preexec_fn()
            os.closerange(3, 1024)  # as exec would, which is how Popen learns that it has succeeded
            os.environ.update(options["env"])
            logging.getLogger("pipestages").handlers.clear()
            Path(f"worker{json.loads(os.environ['TF_CONFIG'])['task']['index']}").write_text(str(os.getpid()))
            os._exit(main(command[3:]))
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    is_worker = command[:3] == [sys.executable, "-m", "pipestages"]
    return subprocess.Popen(command, preexec_fn=become_worker if is_worker else preexec_fn, **options)


if __name__ == "__main__":
    group.subprocess = types.SimpleNamespace(**{**vars(subprocess), "Popen": start})
    sys.exit(main(["launch", *sys.argv[1:]]))
