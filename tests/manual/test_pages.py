"""The pages hold together, and stay true to the code."""

import re

import pytest

from .pages import DOCS, PAGES, REPO, anchors, blocks, unseen


def links(page):
    """Each link's file, and its anchor or nothing."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


def test_the_findings_page_lists_exactly_the_codes_of_the_source_each_once():
    source = "\n".join(file.read_text() for file in REPO.glob("flodl_*/**/*.py"))
    loader = "\n".join(file.read_text() for file in REPO.glob("flodl_deploy/config/*.py"))
    raised = {
        *re.findall(r'(?:refuse|Finding)\(\s*"([a-z-]+)"', source),
        *re.findall(r'"([a-z]+(?:-[a-z]+)+)",\s+(?:cause|f?"[A-Z{])', loader),  # a code, then its cause
    }
    cells = re.findall(r"^\| (`.*?) \|", (REPO / "docs/findings.md").read_text(), re.M)
    listed = re.findall(r"`([a-z-]+)`", " ".join(cells))
    assert {"model-too-large", "unknown-key"} <= raised
    assert raised - set(listed) == set()
    assert [code for code in listed if f'"{code}"' not in source or listed.count(code) > 1] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    assert [file for file, _ in links(page) if not file.exists()] == []
    assert [
        (file.name, anchor) for file, anchor in links(page) if anchor and anchor not in anchors(file)
    ] == []


def test_the_readme_leads_to_every_page():
    assert {*PAGES[1:], *DOCS.glob("**/*.md")} <= {file for file, _ in links(REPO / "README.md")}


def test_every_transcript_is_followed_by_some_test():
    tests = "".join(file.read_text() for file in REPO.glob("tests/**/test_*.py"))
    shown = {str(block) for page in PAGES for block in blocks(page, "console")}
    assert "serve.md#deploy" in shown
    assert shown - set(re.findall(r'follow\(\s*[\w.]+,\s*"([^"]+)"', tests)) == set()


def test_a_shown_line_must_be_printed_whole():
    shown = ["h1  joined", "run ... is done", "h2 joined", "h3"]
    assert unseen(shown, "h1 joined\nrun 12 is done\nh2 not joined\nh3 failed") == ["h2 joined", "h3"]
