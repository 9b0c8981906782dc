"""The manual stays true to the code."""

import re
from pathlib import Path

import pytest

from flodl_deploy.settings import ansible_cfg
from flodl_modules.plugin_utils.config import load_cluster, unsupported

REPO = Path(__file__).parents[1]
PAGES = [REPO / "README.md", REPO / "CONTRIBUTING.md", *sorted(REPO.glob("docs/**/*.md"))]


def test_the_findings_page_lists_exactly_the_codes_of_the_source_each_once():
    source = "\n".join(file.read_text() for file in REPO.glob("flodl_*/**/*.py"))
    loader = "\n".join(file.read_text() for file in REPO.glob("flodl_modules/plugin_utils/config/*.py"))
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
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", ["README.md", "docs/serve.md", "docs/train.md", "docs/torch.md"])
def test_the_first_example_can_be_deployed(page, tmp_path):
    (tmp_path / "fdl.cluster.yml").write_text(
        re.search(r"```yaml\n(.*?)```", (REPO / page).read_text(), re.S)[1]
    )
    cluster = load_cluster(tmp_path / "fdl.cluster.yml")
    assert (len(cluster.hosts), cluster.notices, unsupported(cluster)) == (2, (), [])


@pytest.mark.parametrize("file", sorted(REPO.glob("inventory/**/*.yml")), ids=lambda file: file.name)
def test_the_clones_examples_can_be_deployed(file):
    assert unsupported(load_cluster(file)) == []


def test_the_clone_has_the_settings_that_init_writes():
    ours = (REPO / "ansible.cfg").read_text().replace("collections_path = collections\n", "")
    assert ours == ansible_cfg("inventory/fdl.cluster.yml")
