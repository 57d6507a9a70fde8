"""What needs an IPU imports, and says so when it is called."""

import importlib

import pytest

from ipu_compat.symbols import NotSupported

IPU, POPLAR = "tensorflow.python.ipu", "tensorflow.compiler.plugin.poplar.ops"
NEED_AN_IPU = [
    f"{IPU}.embedded_runtime.embedded_runtime_start",
    f"{IPU}.ops.embedded_runtime.embedded_runtime_call",
    f"{IPU}.ops.application_compile_op.experimental_application_compile_op",
    f"{IPU}.serving.export_single_step",
    f"{IPU}.serving.export_pipeline",
    f"{IPU}.custom_ops.precompiled_user_op",
    f"{POPLAR}.gen_ipu_ops.ipu_event_trace",
    "pva.openReport",
]


def test_each_imports_and_is_refused_by_name(ipu):
    for module, name in (path.rsplit(".", 1) for path in NEED_AN_IPU):
        refused = getattr(importlib.import_module(module), name)
        with pytest.raises(NotSupported, match=f"{name} is not supported"):
            refused(None)
