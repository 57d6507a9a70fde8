"""What is timed against what, each in processes of its own."""
