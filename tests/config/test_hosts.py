"""Which machines a file names, how each is reached, and what overrides what."""

import pytest
from ansible.template import trust_as_template

from flodl_deploy.config import Controller, Source, Ssh, unsupported, with_inventory
from flodl_modules.module_utils.base.findings import Refusal

from .samples import codes, launcher, pipeline, worker

TWO = pipeline("addr: '192.0.2.1:9100', ssh: a", "addr: '192.0.2.2:9100', ssh: b")


def reach(cluster):
    return {host.name: (host.address, host.ssh) for host in cluster.hosts}


def test_nodes_without_ssh_share_this_machine(load):
    cluster = load(pipeline("addr: '127.0.0.1:9100'", "addr: '[::1]:9101'"))
    assert reach(cluster) == {"localhost": ("127.0.0.1", None)}
    assert [node.addr for node in cluster.nodes_on("localhost")] == ["127.0.0.1:9100", "[::1]:9101"]
    assert cluster.controller == Controller("localhost", "127.0.0.1", 1337)


@pytest.mark.parametrize(
    ("typed", "ssh"),
    [
        ("box", Ssh("box")),
        ("'op@example.org@box:2222'", Ssh("box", "op@example.org", 2222)),
        ("'op@[fd00::1]:22'", Ssh("fd00::1", "op", 22)),
        ("'fd00::1'", Ssh("fd00::1")),
        ("localhost", Ssh("localhost")),
        ("{}", Ssh("h1")),
        ("{user: op, options: [ProxyJump=door]}", Ssh("h1", "op", options=("ProxyJump=door",))),
    ],
)
def test_a_host_is_named_for_its_ssh_target(load, typed, ssh):
    (host,) = load(pipeline(f"ssh: {typed}")).hosts
    assert (host.name, host.address, host.ssh, host.ssh_implied) == (ssh.target, "h1", ssh, False)


def test_logins_that_differ_by_port_or_user_are_different_hosts(load):
    logins = ["gw:2201", "gw:2202", "gw:2202", "ann@box", "bob@box", "localhost"]
    nodes = [f"addr: 'n{n}:1', ssh: '{login}'" for n, login in enumerate(logins)]
    hosts = [node.host for node in load(pipeline(*nodes, "addr: 'here:1'")).pipeline.nodes]
    assert hosts == ["gw-2201", "gw-2202", "gw-2202", "box-ann", "box-bob", "localhost-ssh", "localhost"]


def test_deploy_hosts_claims_a_node_by_its_address(load):
    listed = "deploy: {hosts: {h1: {}, box: {address: 192.0.2.2, ssh: {user: op}}}}"
    cluster = load(pipeline("", "addr: '192.0.2.2:9100'") + listed)
    assert reach(cluster) == {"h1": ("h1", Ssh("h1")), "box": ("192.0.2.2", Ssh("box", "op"))}
    assert [host.ssh_implied for host in cluster.hosts] == [True, False]


def test_deploy_hosts_wins_field_by_field(load):
    settings = "user: svc, become: yes, home: /srv, hosts: {a: {ssh: {port: 22}, become: no, home: ~/x}}"
    a, b = load(TWO.replace("ssh: a", "ssh: op@a") + f"deploy: {{{settings}}}").hosts
    assert (a.ssh, a.user, a.become, a.home) == (Ssh("a", "op", 22), "svc", False, "~/x")
    assert (b.ssh, b.user, b.become, b.home) == (Ssh("b"), "svc", True, "/srv")


def test_a_misspelt_override_is_pointed_out(load):
    (notice,) = load(pipeline("ssh: gpu-box") + "deploy: {hosts: {gpubox: {user: a}}}").notices
    assert notice.code == "idle-host" and "Did you mean gpu-box?" in notice.fix


def test_env_is_laid_in_order(load):
    text = launcher(workers=[worker(more="env: {C: worker, D: worker}")])
    text += "  env: {A: cluster, B: cluster}\n"
    text += "deploy: {env: {B: deploy, C: deploy}, hosts: {w1: {env: {D: host}}}}"
    assert load(text).hosts[0].env == {"A": "cluster", "B": "deploy", "C": "worker", "D": "host"}


def test_workers_are_local_by_name_unless_they_have_ssh(load):
    workers = [worker("laptop"), worker("127.0.0.1"), worker("far"), worker("'::1'", "ssh: {port: 2222}")]
    cluster = load(launcher(workers=workers))
    assert [host.ssh for host in cluster.hosts] == [None, None, Ssh("far"), Ssh("::1", port=2222)]
    assert (cluster.controller.address, cluster.host("ctl")) == ("ctl", None)


def test_gpu_ram_share_falls_back_from_recipe_to_worker_to_cluster(load):
    text = launcher("open_admission: true", [worker(more="gpu_ram_share: 0"), worker("w2")])
    text += "  gpu_ram_share: 1.5\njoin: {bin: b}\ndeploy: {hosts: {w2: {join: {gpu_ram_share: 0.2}}, c: }}"
    hosts = load(text).hosts
    assert [host.worker.gpu_ram_share for host in hosts[:2]] == [0, 1.5]
    assert [host.join.gpu_ram_share for host in hosts] == [0, 0.2, 1.5]


def test_a_hosts_recipe_is_merged_and_null_deletes(load):
    overrides = "a: {join: {devices: [1], source: {cwd: x}}}, b: {join: {source: ~, bin: /b}}, c: "
    a, b, c = load(f"join: {{source: {{from: 'file:///s'}}}}\ndeploy: {{hosts: {{{overrides}}}}}").hosts
    assert (a.join.devices, a.join.source) == ((1,), Source("file:///s", cwd="x"))
    assert (b.join.source, b.join.bin) == (None, "/b")
    assert (c.join.devices, c.join.source) == (None, Source("file:///s"))


@pytest.mark.parametrize(
    ("text", "controller", "ssh"),
    [
        ("", Controller("a", "192.0.2.1"), Ssh("a")),
        ("deploy: {controller: {host: b}, port: 1400}", Controller("b", "192.0.2.2", 1400), Ssh("b")),
        ("deploy: {controller: {host: 192.0.2.2}}", Controller("b", "192.0.2.2"), Ssh("b")),
        ("deploy: {controller: {host: ctl, ssh: op@door}}", Controller("door", "ctl"), Ssh("door", "op")),
        ("deploy: {controller: {host: laptop}}", Controller("localhost", "laptop"), None),
        ("cluster: {controller: {host: ctl, port: 1500}}", Controller("ctl", "ctl", 1500), Ssh("ctl")),
        ("cluster: {controller: {host: x}}\ndeploy: {controller: {host: y}}", Controller("y", "y"), Ssh("y")),
    ],
)
def test_our_controller_runs_on_a_host(load, text, controller, ssh):
    cluster = load(TWO + text)
    assert (cluster.controller, cluster.host(controller.host).ssh) == (controller, ssh)


@pytest.mark.parametrize(
    ("text", "standby", "ssh"),
    [
        ("host: b", Controller("b", "192.0.2.2", 1400), Ssh("b")),
        ("host: ctl, ssh: op@door", Controller("door", "ctl", 1400), Ssh("door", "op")),
    ],
)
def test_a_standby_controller_has_a_host_of_its_own_and_shares_the_certificate(load, text, standby, ssh):
    cluster = load(TWO + f"deploy: {{port: 1400, standby_controller: {{{text}}}}}")
    assert (cluster.controller_on(standby.host), cluster.host(standby.host).ssh) == (standby, ssh)
    assert {"192.0.2.1", standby.address} <= set(cluster.controller.names)
    assert not cluster.notices


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("standby_controller: {host: 192.0.2.1}", "conflict"),
        ("standby_controller: {host: b}, network: wireguard", "conflict"),
        ("standby_controller: {host: localhost}", "loopback-address"),
    ],
)
def test_a_standby_controller_that_could_not_take_over_is_refused(errors, text, code):
    assert codes(errors(TWO + f"deploy: {{{text}}}")) == [code]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (pipeline("addr: 'localhost:1'", "addr: 'h2:1', ssh: h2"), "loopback-address"),
        (pipeline("addr: '127.0.1.1:1', ssh: h1") + "deploy: {controller: {host: ctl}}", "loopback-address"),
        (TWO + "deploy: {controller: {host: '::1'}}", "loopback-address"),
        (
            pipeline("", "addr: 'h2:1', ssh: h2") + "deploy: {controller: {host: localhost}}",
            "loopback-address",
        ),
        (pipeline("ssh: {identity_file: a}", "addr: 'h1:2', ssh: {identity_file: b}"), "conflict"),
        (pipeline("ssh: 'g:1'", "addr: 'h2:1', ssh: 'g:2'") + "deploy: {hosts: {g: }}", "duplicate-host"),
        ("deploy: {hosts: {a: , A: }}", "duplicate-host"),
    ],
)
def test_hosts_that_cannot_work_together_are_refused(errors, text, code):
    assert codes(errors(text)) == [code]


@pytest.mark.parametrize("name", ['"-oProxyCommand=x"', '"a b"', '"a\\nb"', '"a\\eb"', '""'])
@pytest.mark.parametrize(
    "text",
    [
        pipeline("ssh: NAME"),
        pipeline("ssh: {target: NAME}"),
        pipeline("ssh: {user: NAME}"),
        launcher(workers=[worker("NAME")]),
        "deploy: {hosts: {NAME: {}}}",
        "deploy: {user: NAME}",
    ],
)
def test_a_name_that_ssh_could_misread_is_refused(errors, text, name):
    (error,) = errors(text.replace("NAME", name))
    assert error.code == "bad-value" and error.cause.isprintable()


def test_inventory_variables_win_over_the_file(load):
    given = {"flodl_user": "svc", "flodl_home": "/srv", "flodl_become": "True", "flodl_env": "{'B': 1}"}
    given |= {
        "flodl_ckpt_dir": trust_as_template("/{{ x }}"),
        "flodl_device": "NVIDIA",
        "flodl_until": "ready",
    }
    given |= {"flodl_precision": "f64", "flodl_max_ram_gb": "2", "flodl_address": "a.lan", "flodl_other": 1}
    before = load(TWO + "deploy: {env: {A: file, B: file}, user: op}")
    cluster = with_inventory(before, {"a": given, "stranger": {"flodl_user": "-"}})
    host, node = cluster.hosts[0], cluster.pipeline.nodes[0]
    assert (host.user, host.home, host.become, host.address) == ("svc", "/srv", True, "a.lan")
    assert (host.env, cluster.until) == ({"A": "file", "B": "1"}, "ready")
    assert (node.ckpt_dir, node.devices, node.max_ram_gb) == ("/{{ x }}", ("cuda",), 2.0)
    assert type(node.ckpt_dir) is str
    assert (cluster.hosts[1:], cluster.pipeline.nodes[1:]) == (before.hosts[1:], before.pipeline.nodes[1:])
    assert unsupported(cluster)[0].cause.startswith("flodl_precision of a: ")


def test_bad_inventory_variables_are_all_named(load):
    variables = {
        "a": {"flodl_precision": "fp16", "flodl_env": {"FDL_ENV": "x"}, "flodl_until": "ready"},
        "b": {"flodl_max_ram_gb": float("nan"), "flodl_become": "maybe", "flodl_until": "joined"},
    }
    with pytest.raises(Refusal) as caught:
        with_inventory(load(TWO), variables)
    assert [finding.cause[:17] for finding in caught.value.findings] == [
        f"Inventory host {h}:" for h in "aabbb"
    ]
    assert "Did you mean f16?" in str(caught.value)


def test_a_bare_recipe_takes_the_inventorys_hosts(load):
    cluster = load("join: {bin: b, data_source: 'sshfs://nas/d'}\ndeploy: {user: op, env: {A: b}}")
    override = {"flodl_join": {"devices": [0], "data_source": None}}
    gpu, local = with_inventory(cluster, {"gpu": override, "localhost": {}}).hosts
    assert (gpu.ssh, gpu.ssh_implied, gpu.user, gpu.env) == (Ssh("gpu"), True, "op", {"A": "b"})
    assert (gpu.join.bin, gpu.join.devices, gpu.join.data_path) == ("b", (0,), None)
    assert (local.ssh, local.join) == (None, cluster.join)


def test_discovered_nodes_go_last_and_known_addrs_are_dropped(load):
    found = "discover: {ssh_hosts: ['op@b:2222', A, b, alias], ckpt_dir: /found, precision: f16}"
    text = pipeline(
        "addr: 'a:9100', ssh: a", "addr: 'a:9101', ssh: a, role: standby, standby_for: 'B:9100'", top=found
    )
    cluster = load(text + "deploy: {hosts: {alias: {address: 192.0.2.7}}}")

    nodes = cluster.pipeline.nodes
    assert [node.addr for node in nodes] == ["a:9100", "a:9101", "b:9100", "192.0.2.7:9100"]
    assert (nodes[1].standby_for, nodes[2].ckpt_dir, nodes[2].precision) == ("b:9100", "/found", "f16")
    assert [(host.name, host.optional) for host in cluster.hosts] == [
        ("a", False),
        ("b", True),
        ("alias", True),
    ]
    assert (cluster.host("b").ssh, cluster.notices) == (Ssh("b", "op", 2222), ())
    chosen = with_inventory(cluster, {"b": {"flodl_device": "cpu"}}).pipeline.nodes
    assert [node.any_device for node in chosen] == [False, False, False, True]


def test_the_first_discovered_host_is_needed_where_it_has_the_controller(load):
    cluster = load("pipeline: {model: m, discover: {ssh_hosts: [a, b], ckpt_dir: /m}}")
    assert (cluster.controller.host, [host.optional for host in cluster.hosts]) == ("a", [False, True])
