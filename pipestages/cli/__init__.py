"""The `pipestages` command: its arguments, its console, and the commands that do not train."""
