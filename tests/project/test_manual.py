"""The examples and the code in the docs run, and the docs' links lead somewhere."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
LONG = ("fine_tuning", "multiple_choice", "reranking", "semantic_search")


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs a script in this process, which has already paid for the imports."""

    def run_script(program, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(program.parent)
        monkeypatch.setattr(sys, "argv", [str(program), *arguments])
        with torch.enable_grad():
            runpy.run_path(str(program), run_name="__main__")
        return capfd.readouterr().out

    return run_script


@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p)], ids=lambda page: page.name)
def test_code_in_the_docs(page, run, tmp_path):
    program = tmp_path / "page.py"
    program.write_text(code_of(page))
    run(program)


@pytest.mark.parametrize(
    "example",
    [pytest.param(e, marks=pytest.mark.slow if e.stem in LONG else ()) for e in EXAMPLES],
    ids=lambda example: example.name,
)
def test_example(example, run):
    printed = run(example)
    assert printed.strip()
    if example.name == "embed.py":
        figures = dict(re.split(r" {2,}", line) for line in printed.splitlines())
        assert figures["graphs compiled"] == "1"
        assert float(figures["largest difference from eager"]) < 1e-4


@pytest.mark.slow
def test_a_short_soak(run):
    printed = run(ROOT / "examples" / "serving" / "soak.py", "--minutes=2")
    assert printed.count("with 0 compiles") == 2 and "Every answer was right." in printed


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        for link, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / link if link else page
            assert target.exists(), f"{page.name} links to {link}"
            assert not anchor or anchor in anchors_of(target), f"{page.name}: {link}#{anchor}"


def test_users_are_shown_only_public_names():
    programs = [code_of(page) for page in PAGES if page.name != "CONTRIBUTING.md"]
    for program in programs + [file.read_text() for file in ROOT.glob("examples/**/*.py")]:
        inner = re.findall(r"^\s*from ragged_compile\.(?!testing |hf )\S+", program, re.M)
        assert not inner and not re.search(r"from ragged_compile import .*\bops\b", program)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"{page.relative_to(ROOT)})" not in readme] == []
