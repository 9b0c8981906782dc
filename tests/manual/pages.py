"""Reads the manual, so that tests take their files and commands from its pages.

A `console` block is a transcript: each `$` line is run, and the lines under it must be among those that it
prints. `...` stands for any text. An `sh` block is only parsed.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

REPO = Path(__file__).resolve().parents[2]
DOCS = REPO / "docs"
PAGES = [REPO / "README.md", REPO / "CHANGELOG.md", REPO / "CONTRIBUTING.md", *sorted(DOCS.glob("*.md"))]
_PARTS = re.compile(r"^```(\w*)\n(.*?)^```$|^#+ ([^\n]+)", re.M | re.S)


@dataclass(frozen=True)
class Block:
    page: Path
    section: str
    language: str
    text: str

    def __str__(self):
        return f"{os.path.relpath(self.page, DOCS)}#{self.section}"


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def anchors(page):
    return [anchor(heading) for _, _, heading in _PARTS.findall(page.read_text()) if heading]


def blocks(page, *languages):
    section = ""
    for language, text, heading in _PARTS.findall(page.read_text()):
        if heading:
            section = anchor(heading)
        elif language in languages:
            yield Block(page, section, language, text)


def transcript(text):
    """Each command, with the lines shown under it."""
    steps = re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.M)[1:]
    return [(command, shown) for command, *shown in map(str.splitlines, steps)]


def renamed(text, names):
    for theirs, ours in (names or {}).items():
        text = re.sub(rf"\b{re.escape(theirs)}\b", ours, text)
    return text


def merged(lower, upper):
    """As the loader merges: maps by key, and None deletes."""
    if not (isinstance(lower, dict) and isinstance(upper, dict)):
        return upper
    both = lower | {key: merged(lower.get(key), value) for key, value in upper.items()}
    return {key: value for key, value in both.items() if value is not None}


def example(page, names=None, changes=None):
    """The file that a page or a section leads with. `names` gives our words for its, such as its hosts."""
    file, _, section = page.partition("#")
    text = next(block.text for block in blocks(DOCS / file, "yaml") if section in ("", block.section))
    return merged(yaml.safe_load(renamed(text, names)), changes or {})


def unseen(shown, printed):
    """The lines of the page that were not printed. The widths of columns do not count."""
    lines = [" ".join(line.split()) for line in printed.splitlines()]

    def pattern(line):
        return ".*".join(map(re.escape, " ".join(line.split()).split("...")))

    return [line for line in shown if line and not any(re.fullmatch(pattern(line), one) for one in lines)]


def follow(project, place, names=None):
    """Run the transcripts of a section such as `serve.md#deploy`. Returns what its last command printed.

    A command must exit 0, unless a comment on its line says `# exits N`.
    """
    found = [block for block in blocks(DOCS / place.partition("#")[0], "console") if str(block) == place]
    assert found, f"{place} has no commands"
    env = {"PATH": f"{project.programs}{os.pathsep}{os.environ['PATH']}"}
    for command, shown in (step for block in found for step in transcript(renamed(block.text, names))):
        status = re.search(r"# exits (\d)", command)
        done = project.run("/bin/sh", "-c", command, env=env, expect=int(status[1]) if status else 0)
        assert unseen(shown, f"{done.stdout}\n{done.stderr}") == [], f"{command}\n{done.output}"
    return done.output
