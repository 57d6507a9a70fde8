from pipestages.values import *  # noqa: F403
