"""What a lowered pipeline keeps between actions: accumulators, feeds, collected outputs and the stages' variables."""
