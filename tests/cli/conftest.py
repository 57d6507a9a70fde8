from tests.run.conftest import trained, workspace  # noqa: F401  (fixtures)
