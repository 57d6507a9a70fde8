"""GLUE: its tasks, their files, and their scores."""
