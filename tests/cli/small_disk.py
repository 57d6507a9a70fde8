"""The `pipestages` command, in a process whose writes fail past the 500th byte of a file."""

import os
import resource
import sys

from pipestages.cli.main import main

if __name__ == "__main__":
    sys.dont_write_bytecode = True  # Python would keep the cut files, and other processes would fail to import them
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
    sys.exit(main())
