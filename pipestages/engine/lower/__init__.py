"""Pass 5: builds the op that runs: a loop for each device, driven by the schedule's table, and the update."""
