"""Runs each page's `python` blocks in one namespace, and checks its `yaml` blocks with their data.

A block that starts with a comment such as `# mine.py` is saved under that name first.
"""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import nnode

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@each_page
def test_examples_run(page, tmp_path, monkeypatch, no_figures):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    text, namespace, dtype = page.read_text("utf-8"), {"__name__": "__main__"}, torch.get_default_dtype()
    try:
        for block in FENCE.finditer(text):
            language, source = block.groups()
            named = re.match(r"# (\w+\.(?:py|yaml))\n", source)
            path = Path(named[1] if named else "example.yaml")
            if named or language == "yaml":
                path.write_text(source, "utf-8")
            if language == "yaml":
                nnode.check(path, allow_code=True)
            elif language == "python":
                # Blank lines in front make a traceback point into the page.
                exec(compile("\n" * text.count("\n", 0, block.start(2)) + source, page, "exec"), namespace)
    finally:
        torch.set_default_dtype(dtype)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub("`[^`]*`", "", FENCE.sub("", page.read_text("utf-8")))
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_api_reference_is_current():
    page = runpy.run_path(ROOT / "scripts/write_api.py")["page"]()
    assert (ROOT / "docs/api.md").read_text("utf-8") == page, "Run scripts/write_api.py"
