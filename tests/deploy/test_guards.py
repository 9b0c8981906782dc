"""Runs that plain Ansible would end with status 0, and bad input that needs no host."""

import pytest

from tests.runtime.rig import free_ports

from .project import Project

pytestmark = pytest.mark.slow


def local_nodes(count=1, **settings):
    ports = free_ports(count + 1)
    nodes = [
        {"addr": f"127.0.0.1:{port}", "ckpt_dir": "/tmp", "precision": "f32", **settings}
        for port in ports[1:]
    ]
    return nodes, ports[0]


@pytest.fixture
def project(tmp_path, tiny):
    project = Project(tmp_path, None)
    nodes, port = local_nodes(ckpt_dir=str(tmp_path / "weights"))
    project.write(tiny, nodes, port=port)
    return project


def collection_playbook(project, *arguments):
    return project.run("ansible-playbook", "flodl.cluster.deploy", *arguments, expect=2).output


def test_without_the_plugin_the_play_fails_and_prints_the_fix(project):
    assert "ANSIBLE_INVENTORY_ENABLED=flodl.cluster.fdl" in collection_playbook(project, "-i", project.file)


def test_a_run_without_a_cluster_file_fails(project):
    assert "[no-cluster-file]" in collection_playbook(project)


def test_a_limit_that_selects_only_strangers_fails(project):
    arguments = ["-i", "stranger,", "-e", f"flodl_config={project.file}", "--limit", "stranger"]
    assert "[no-hosts]" in collection_playbook(project, *arguments)


def test_a_limit_that_selects_nobody_fails(project):
    assert "no hosts" in project.cli("up", "--limit", "nobody", expect=2).stderr


def test_an_inventory_that_lacks_a_host_of_the_file_fails(project, tiny):
    project.write(tiny, [{"addr": "a.invalid:9100", "ssh": "a.invalid", "ckpt_dir": "x"}])
    said = collection_playbook(project, "-i", "localhost,", "-e", f"flodl_config={project.file}")
    assert "The inventory lacks a.invalid" in said


def test_a_broken_file_ends_the_playbook(project):
    project.file.write_text("pipeline:\n  modle: x\n")
    assert "fdl.cluster.yml:2" in project.playbook(expect=2).stderr


def test_a_missing_model_folder_is_named(project):
    project.file.write_text(project.file.read_text().replace("model: /", "model: /no/such/"))
    codes, said = project.refused(expect=2)
    assert codes == {"localhost": ["unknown-model"]}
    assert "/no/such/" in said


def test_a_model_that_does_not_fit_is_refused_with_the_shortfall(project, tiny):
    nodes, port = local_nodes(2, max_ram_gb=0.1, ckpt_dir=str(project.folder / "weights"))
    project.write(tiny, nodes, port=port)
    codes, said = project.refused(expect=2)
    assert codes == {"localhost": ["model-too-large"]}
    assert "does not fit, by " in said and "would need" in said
    assert f"Not even one layer fits {nodes[0]['addr']}, {nodes[1]['addr']}." in said
    assert "raise max_ram_gb" in said
    assert not (project.home / "clusters/default/hosts").exists()


def test_a_token_in_vault_needs_its_password_and_is_never_shown(project, tiny):
    token = "5f0e1d2c3b4a69788796a5b4c3d2e1f0"
    (project.folder / "password").write_text("open sesame")
    (project.folder / "token").write_text(token)
    project.run("ansible-vault", "encrypt", "--vault-password-file", "password", "token")
    nodes, port = local_nodes(ckpt_dir=str(project.folder / "weights"))
    project.write(tiny, nodes, port=port, token_file="token")

    assert "[token-locked]" in project.cli("plan", expect=2).stderr
    opened = project.cli("plan", "-J", "-vvvv", input="open sesame\n")

    assert "0:6" in opened.stdout
    assert token not in opened.output
    assert "open sesame" not in opened.output
