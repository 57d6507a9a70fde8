"""`python -m ipu_compat SCRIPT [ARGS...]`."""

import sys

from ipu_compat.launcher import main

if __name__ == "__main__":
    main(sys.argv[1:])
