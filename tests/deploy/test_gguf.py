"""A split GGUF model, deployed with no precision."""

import pytest

from tests.runtime.ggufs import header_of, quantized, tensors_of, write
from tests.runtime.tiny import make_tiny_model

from .project import Project, node

pytestmark = [pytest.mark.hosts, pytest.mark.long]


def test_it_is_served_as_stored_and_outlives_a_truncated_successor(make_bed, cache, tmp_path):
    plain = make_tiny_model(tmp_path / "plain")
    header, tensors = header_of(plain), quantized(tensors_of(plain), "Q5_0")
    write(tmp_path / "tiny.gguf", header, tensors, split_max_tensors=30)
    short = write(tmp_path / "short.gguf", header, tensors)
    short.write_bytes(short.read_bytes()[:-100])
    nodes = [{key: one for key, one in node(host).items() if key != "precision"} for host in ("h1", "h2")]
    with make_bed(2) as bed:
        project = Project(tmp_path / "project", cache, bed)
        project.write(tmp_path / "tiny-00001-of-00002.gguf", nodes)
        assert project.json("up")["serving"]
        assert project.cli("status").stdout.count(" stored ") == 2
        assert not any(row["changed"] for row in project.json("up")["hosts"])

        project.write(short, nodes)
        said = " ".join(project.cli("up", expect=2).stderr.split())
        assert "short.gguf" in said and "Download it again" in said
        assert project.json("generate", "--max-tokens", 8, "Hi")["token_ids"]
