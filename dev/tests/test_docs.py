"""The docs say what the program does."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def test_command_line_page_has_the_help():
    text = subprocess.run([ROOT / "train_moe", "--help"], capture_output=True, text=True, check=True).stdout
    assert f"```text\n{text}```" in (ROOT / "docs/command-line.md").read_text()


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [(page, *link) for page in pages for link in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text())]
    assert links
    for page, path, anchor in links:
        target = (page.parent / path if path else page).read_text()
        headings = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in re.findall(r"(?m)^#+ (.*)", target)]
        assert not anchor or anchor in headings, (page, path, anchor)
