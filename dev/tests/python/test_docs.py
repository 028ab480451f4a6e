"""The docs agree with the programs and the source tree."""

import re

import pytest
from support import ROOT, TOKENIZER, TRAINER, run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(("program", "page"), [(TRAINER, "command-line.md"), (TOKENIZER, "data.md")])
def test_page_has_the_help(program, page):
    assert f"```text\n{run([program, '--help']).stdout}```" in (ROOT / "docs" / page).read_text()


def anchors_in(page):
    """Returns the names that GitHub gives to a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text())]
    assert links
    broken = []
    for page, path, anchor in links:
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_in(target)):
            broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_paths_in_the_text_exist():
    pattern = r"(?<![\w/.-])(?:dev|moe|scripts|tokenizer)/[\w/.-]*\w"
    mentioned = {(page.name, path) for page in PAGES for path in re.findall(pattern, page.read_text())}
    assert mentioned and [(page, path) for page, path in sorted(mentioned) if not (ROOT / path).exists()] == []


def test_map_has_every_header():
    listed = set(re.findall(r"`(\w+\.(?:h|cuh|inc))`", (ROOT / "docs/code.md").read_text()))
    headers = {path.name for path in ROOT.glob("moe/*/*") if path.suffix in (".h", ".cuh", ".inc")}
    others = {path.name for pattern in ("*.h", "tokenizer/*.h", "dev/**/*.h") for path in ROOT.glob(pattern)}
    assert headers - listed == set(), "docs/code.md does not list these"
    assert listed - headers - others == set(), "docs/code.md lists these, which do not exist"


def test_readme_lists_every_page():
    readme, *others = PAGES
    assert [page.name for page in others if f"]({page.relative_to(ROOT)})" not in readme.read_text()] == []
