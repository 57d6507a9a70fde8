import sys

from pipestages.cli.main import main

sys.exit(main())
