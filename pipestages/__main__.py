import sys

from pipestages.run.cli import main

sys.exit(main())
