"""`python -m ipu_compat --check PATH`: the Graphcore names that a program uses, found without running it."""
