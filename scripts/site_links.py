"""An MkDocs hook that brings the files which the docs link to outside docs/, such as the README, into the site."""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def _place_in_site(path):
    return path if DOCS in path.parents else DOCS / "repository" / path.relative_to(ROOT)


def on_files(files, config):
    paths = [Path(file.abs_src_path) for file in files.documentation_pages()]
    for path in paths:  # it grows, so that the links of added pages are followed too
        for link in LINK.findall(path.read_text(encoding="utf-8")) if path.suffix == ".md" else ():
            target = (path.parent / link).resolve()
            if target.is_file() and DOCS not in target.parents and target not in paths:
                paths.append(target)
                place = _place_in_site(target).relative_to(DOCS).as_posix()
                files.append(File.generated(config, place, abs_src_path=str(target)))


def on_page_markdown(markdown, page, **_):
    source = Path(page.file.abs_src_path)

    def moved(link):
        target = (source.parent / link.group()).resolve()
        if not target.is_file():
            return link.group()  # for MkDocs to report
        return os.path.relpath(_place_in_site(target), _place_in_site(source).parent)

    return LINK.sub(moved, markdown)
