"""Pass 2: finds which traced ops run, how often and in what order, and refuses what a plain loop would do otherwise."""
