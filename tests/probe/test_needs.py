"""What the cluster file asks of each host."""

import pytest

from flodl_deploy.config import load_cluster
from flodl_deploy.probe.needs import Options, request_for

from .support import codes, told

TOKEN = "00112233445566778899aabbccddeeff"
WORKER = """
cluster:
  controller: {host: ctl, path: /p}
  workers:
    - {host: a, ssh: {user: op}, local_devices: [1], nccl_socket_ifname: ib0, path: /p, arch: builds/sm61,
       data_path: /d, docker: cuda}
"""
RECIPE = f"""
join:
  token: "{TOKEN}"
  libtorch: auto
  source: {{from: "git+https://example.org/t.git#v1", bin: t}}
  data_source: sshfs://nas/export
  ssh: {{target: gate}}
deploy: {{hosts: {{a: {{ssh: {{user: op}}}}}}}}
"""


@pytest.fixture
def needs(tmp_path):
    def needs(text, **options):
        (tmp_path / "fdl.cluster.yml").write_text(text)
        cluster = load_cluster(tmp_path / "fdl.cluster.yml")
        return request_for(cluster, cluster.hosts[0], Options(**options))

    return needs


def test_a_workers_keys_become_flodls_flags_and_the_commands_flags_win(needs):
    expected = {
        "libtorch_path": "/p/libtorch/builds/sm61",
        "data_path": "/d",
        "docker": "cuda",
        "devices": (1,),
    }

    assert needs(WORKER).items() >= (expected | {"interface": "ib0"}).items()
    assert needs(WORKER, data_path="/other")["data_path"] == "/other"


def test_a_recipe_needs_the_programs_that_it_runs_and_the_token_stays_behind(needs):
    request = needs(RECIPE)

    assert set(request["programs"]) == {"ssh", "sshfs", "git", "c++", "cargo"}
    assert (request["headers"], request["data_path"], request["tunnels"]) == ("error", "/flodl/data", True)
    assert TOKEN not in repr(request)


@pytest.mark.parametrize(("policy", "measured"), [("auto", True), ("ram_balanced", False)])
def test_memory_speed_is_measured_only_for_a_policy_that_uses_it(needs, policy, measured):
    node = "{addr: 'localhost:9100', ckpt_dir: m}"

    request = needs(f"pipeline: {{model: a/b, placement: {{policy: {policy}}}, nodes: [{node}]}}")

    assert request["measure_copy"] == measured
    assert [port["address"] for port in request["ports"]] == ["localhost", "127.0.0.1"]  # as each will bind


def test_a_service_gets_none_of_the_logins_library_settings_or_path(machine, monkeypatch):
    machine.kfd_node(1, 100301)
    machine.libtorch("rocm70", "gfx1030")
    machine.tool("only-in-my-login", "true")
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "10.3.0")
    monkeypatch.setenv("PATH", machine.env.pop("PATH"))

    assert machine.probe(programs=["only-in-my-login"])["ready"]
    report = machine.probe(programs=["only-in-my-login"], service=True)
    assert set(codes(report)) == {"libtorch-gpu-not-covered", "program-missing"}


def test_a_missing_binary_or_checkout_is_named(machine):
    report = machine.probe(binary=str(machine.write("train")), project_path=f"{machine.root}/gone")

    assert "train" in told(report, "binary-missing")
    assert "gone" in told(report, "project-missing")
