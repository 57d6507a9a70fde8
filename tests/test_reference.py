"""Every public callable and config key is documented, the examples run, and the generated pages are up to date."""

import contextlib
import doctest
import sys

import pytest

from pipestages.tfcompat import IS_TF1, tf
from scripts import reference

ENTRIES = [entry for page in reference.PAGES for entry in reference.entries(page)]
WITH_EXAMPLES = {entry.name: entry for entry in ENTRIES if ">>>" in entry.text}

MAIN = {
    "pipestages": "pipeline InfeedQueue OutfeedQueue CrossReplicaOptimizer Kernels PrecisionPolicy check_portable",
    "pipestages.optim": "AdamW LAMB LARS ClipByGlobalNorm LossScaleOptimizer rates.warm_up",
    "pipestages.schedule": "Schedule build_schedule simulate validate find_plan",
    "pipestages.compose": "Network pipeline_arguments pipelined keras.PipelinedModel",
    "pipestages.run": "values.integer",
    "estimators": "IPUPipelineEstimator",
    "resnet": "basic_pipelined_training_step",
    "bert": "build_network",
}


def faults(entry):
    if not entry.text.strip() or entry.text.startswith(("Args:", "Attributes:")):
        return ["has no docstring"]
    names = [parameter.name for parameter in entry.parameters]
    meanings = entry.section("param", "attribute")
    missing = [f"does not document {name}" for name in names if not meanings.get(name)]
    return missing + [f"has no argument {name}" for name in entry.section("param") if name not in names]


@pytest.mark.parametrize("page", reference.PAGES)
def test_every_public_callable_documents_its_arguments(page):
    found = [f"{entry.name} {fault}" for entry in reference.entries(page) for fault in faults(entry)]
    assert not found, "\n".join(found)


def test_a_gap_in_a_docstring_is_found():
    def documented(kept, forgotten=1):
        """Does nothing.

        Args:
            kept: a value.
            removed: another.
        """

    assert faults(reference.Entry("documented", documented)) == [
        "does not document forgotten",
        "has no argument removed",
    ]
    assert faults(reference.Entry("bare", lambda: None)) == ["has no docstring"]


def test_the_main_callables_have_examples():
    wanted = [f"{package}.{name}" for package, names in MAIN.items() for name in names.split()]
    assert [name for name in wanted if name not in WITH_EXAMPLES] == []


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(WITH_EXAMPLES[name].text, {"__name__": "example"}, name, None, 0)
    runner, report = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS), []
    if name == "pipestages.PipelinedStep" and IS_TF1:
        pytest.skip("needs eager execution")
    is_eager = name.startswith(("pipestages.compose.keras", "pipestages.PipelinedStep")) and not IS_TF1
    with contextlib.ExitStack() if is_eager else tf.Graph().as_default():
        failed, _ = runner.run(example, out=report.append)
    assert not failed, "".join(report)


def test_every_config_key_is_documented():
    assert [key.name for keys in reference.key_groups().values() for key in keys if not key.doc.strip()] == []


@pytest.mark.skipif(sys.version_info < (3, 7), reason="the pages are generated on current Python")
def test_the_generated_pages_are_up_to_date():
    pages = reference.pages()
    files = {*pages, *(reference.ROOT / "docs" / "reference").glob("*")}
    stale = [path.name for path in files if not path.exists() or path.read_text(encoding="utf-8") != pages.get(path)]
    assert not stale, f"Stale: {', '.join(sorted(stale))}. Run `.venv/bin/python scripts/reference.py`."
