"""Every Python example in the README, CONTRIBUTING.md and the docs runs, and every link leads somewhere."""

import re
import sys
from pathlib import Path

import pytest

from pipestages.cli.main import main
from pipestages.tfcompat import IS_TF1, tf

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    with tf.Graph().as_default():
        for example in examples(page):
            exec(compile(example, str(page), "exec"), namespace)


def test_the_tutorials_commands_work_on_its_files(tmp_path, monkeypatch, capsys, no_loss_curve):
    page = ROOT / "docs" / "tutorial.md"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("wave_model.py").write_text(examples(page)[0] + examples(page)[-1], encoding="utf-8")
    Path("wave.yml").write_text(*examples(page, "yaml"), encoding="utf-8")
    (commands,) = examples(page, "sh")
    assert [main(command.split()[1:]) for command in commands.splitlines()] == [0, 0, 0]
    assert "".join(capsys.readouterr()).count("Using the plan in") == 2
    assert {"cuts.json", "verify.json", "ckpt-20"} <= {path.name for path in Path("runs/wave").iterdir()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    names = [page.name for page in (ROOT / "docs").glob("*.md") if page.name != "index.md"]  # the site's home page
    assert [name for name in names if f"(docs/{name})" not in readme] == []


@pytest.mark.skipif(IS_TF1, reason="needs eager execution")
def test_the_eager_steps_examples_run():
    exec("".join(examples(ROOT / "docs" / "eager.md", "py")), {})
