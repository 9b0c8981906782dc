"""Defaults, and the rules that span keys."""

import pytest

from flodl_deploy.config import Admission, Join, Node, Source, unsupported

from .samples import OTHER_TOKEN, TOKEN, codes, launcher, pipeline, worker

MANUAL = "placement: {policy: manual}"
OPEN = "discovery: true, min_rank_start: 2"
RECIPE = "join: {bin: b}\n"
SECOND = "addr: 'h2:9100'"


def test_a_pipeline_has_its_defaults(load):
    cluster = load(pipeline())
    assert cluster.pipeline.nodes == (Node("h1", 9100, "localhost", "/m"),)
    assert (cluster.workload, cluster.pipeline.reserve_ram_gb) == ("pipeline", 0.5)
    assert (cluster.notices, unsupported(cluster)) == ((), [])


def test_a_nodes_seed_wins_even_when_zero(load):
    nodes = load(pipeline("rng_seed: 0", SECOND, top="rng_seed: 18446744073709551615")).pipeline.nodes
    assert [node.rng_seed for node in nodes] == [0, 2**64 - 1]


def test_a_recipe_has_its_defaults(load):
    cluster = load("join: {source: {from: 'git+https://h/r.git#v3'}, data_source: 'sshfs://op@nas/data'}")
    source = Source("git+https://h/r.git#v3", build="cargo build --release")
    assert cluster.join == Join(source=source, data_source="sshfs://op@nas/data", data_path="/flodl/data")
    assert (cluster.workload, cluster.hosts) == ("flodl", ())


@pytest.mark.parametrize(
    ("recipe", "dials"),
    [
        ("", "ctl:1337"),
        ("ssh: {target: door}", "127.0.0.1:1337"),
        ("controller: 'fd00::1'", "[fd00::1]:1337"),
    ],
)
def test_agents_dial_the_files_controller_unless_told_otherwise(load, recipe, dials):
    assert load(launcher("open_admission: true") + f"join: {{bin: b, {recipe}}}").join.controller == dials


@pytest.mark.parametrize(
    ("window", "devices", "expected"),
    [
        ("", "[0, 1]", Admission(3, 3)),
        ("", "ALL", Admission(None, None)),
        ("start: manual, join_timeout: 900", "[0]", Admission(2, None, 900, 900, start="manual")),
        (OPEN, "[0]", Admission(2, None, discovery=True)),
    ],
)
def test_the_window_defaults_to_the_workers_gpus(load, window, devices, expected):
    assert load(launcher(window, [worker(), worker("w2", devices=devices)])).admission == expected


REFUSED = [
    (pipeline(top="discover: {subnet: 192.0.2.0/24}"), "subnet-scan"),
    ("pipeline: {model: m, discover: {subnet: 192.0.2.0/24}}", "subnet-scan"),
    (pipeline("layers: '0:4'", top=MANUAL + "\n  discover: {ssh_hosts: [a], ckpt_dir: /m}"), "conflict"),
    *((pipeline("layers: '0:4'", f"{SECOND}, layers: '{at}:8'"), "layers-not-contiguous") for at in (3, 5)),
    ("pipeline: {model: m}", "no-nodes"),
    (pipeline("role: draining"), "no-nodes"),
    (pipeline("", "addr: 'H1:9100'"), "duplicate-address"),
    (pipeline("addr: '[fd00::1]:1'", "addr: '[fd00:0::1]:1'"), "duplicate-address"),
    (pipeline("addr: 'h1:1337'"), "duplicate-address"),
    (pipeline("", f"{SECOND}, role: standby, standby_for: 'h1:9101'"), "unknown-node"),
    (pipeline("", f"{SECOND}, standby_for: 'h1:9100'"), "conflict"),
    (pipeline("layers: '0:4'", SECOND, top=MANUAL), "missing-key"),
    (pipeline("layers: '0:4'", f"{SECOND}, layers: '5:8'", top=MANUAL), "layers-not-contiguous"),
    (pipeline("layers: '0:4'", f"{SECOND}, layers: '3:8'", top=MANUAL), "layers-not-contiguous"),
    *(
        (pipeline(f"layers: '{text}'", top=MANUAL), "bad-value")
        for text in ("4:4", "0-4", "4", "-1:4", "1:2:3")
    ),
    *(
        (pipeline(f"addr: '{a}'"), "bad-value")
        for a in ("::1:9", "h:0", "h:65536", "0.0.0.0:1", "1.2.3.400:1")
    ),
    *((pipeline(f"device: '{name}'"), "bad-value") for name in ("cuda:0", "mps", "+", "")),
    *(
        (pipeline(f"precision: {name}"), "bad-value")
        for name in ("f8e4", "f9", "bf", "fp8e4m3", "f8e4m3fnuz")
    ),
    (pipeline(top="discover: {subnet: 10.0.0.0/8}"), "bad-value"),
    (pipeline(top="discover: {ssh_hosts: [a]}"), "missing-key"),
    (pipeline() + RECIPE, "conflict"),
    ("deploy: {workload: pipeline}", "missing-key"),
    ("deploy: {until: joined}", "conflict"),
    ("deploy: {wheels: w, index: 'https://h/simple'}", "conflict"),
    ("deploy: {home: relative}", "bad-value"),
    *((f"deploy: {{name: '{name}'}}", "bad-value") for name in ("..", "a b", "a%i", "-a", "é", "a" * 49)),
    *(
        (f"deploy: {{env: {{{name}: a}}}}", "bad-value")
        for name in ("1A", "A-B", "FDL_ENV", "FLODL_INTERNAL_X")
    ),
    (launcher(workers=[worker(more="env: {CUDA_VISIBLE_DEVICES: 0}")]), "bad-value"),
    (launcher().replace("path: /c,", ""), "missing-key"),
    (launcher(workers=[]), "no-workers"),
    (launcher(workers=[worker(), worker("W1")]), "duplicate-host"),
    (launcher(workers=[worker(), worker("w2").replace("eth0", "''")]), "bad-value"),
    *((launcher(workers=[worker(devices=d)]), "bad-value") for d in ("[]", "[0, 0]", "[256]", "some")),
    (launcher(workers=[worker(more="ranks: [0]")]), "bad-value"),
    (launcher(workers=[worker(more="ssh: w1")]), "wrong-type"),
    (launcher(workers=[worker(more="libtorch_path: /l")]), "outdated-key"),
    (launcher(workers=[worker(more="gpu_ram_share: -0.1")]), "bad-value"),
    (launcher(workers=[worker("laptop", "tunnel: true")]), "conflict"),
    (launcher("discovery: true"), "missing-key"),
    (launcher("min_rank_start: 0"), "bad-value"),
    (launcher("min_rank_start: 2"), "conflict"),
    (launcher(f"{OPEN}, target_ranks: 1"), "conflict"),
    (launcher("start: manual, target_ranks: 1"), "conflict"),
    (launcher("max_join_timeout: 299"), "conflict"),
    (launcher(f"open_admission: true, token: {TOKEN}"), "conflict"),
    (launcher("tunnel_only: true", [worker(more="tunnel: true")]), "conflict"),
    (launcher(f"{OPEN}, tunnel_only: true"), "conflict"),
    (launcher(OPEN) + RECIPE, "never-admitted"),
    (launcher(OPEN) + f"join: {{bin: b, token: {TOKEN}}}", "never-admitted"),
    (launcher(f"{OPEN}, token: {TOKEN}") + f"join: {{bin: b, token: {OTHER_TOKEN}}}", "token-mismatch"),
    ("join: {bin: b, source: {from: 'file:///s'}}", "conflict"),
    ("join: {bin: b, ssh: {user: op}}", "missing-key"),
    ("join: {source: {bin: b}}", "missing-key"),
    ("join: {bin: b, libtorch: cu118}", "bad-value"),
    ("join: {bin: b, host: same}\ndeploy: {hosts: {a: , b: }}", "duplicate-host"),
    *(
        (f"join: {{source: {{from: '{url}'}}}}", "bad-value")
        for url in ("/src", "file://src", "https://h/r#v", "git+https://h/r", "rsync://h:/", "rsync://@h:/a")
    ),
    *(
        (f"join: {{data_source: '{url}'}}", "bad-value")
        for url in ("nfs://h/a", "sshfs://h:a", "sshfs://-o/a")
    ),
    (RECIPE + "deploy: {hosts: {a: {join: {source: {from: 'file:///s'}}}}}", "conflict"),
    (RECIPE + "deploy: {hosts: {a: {join: {ssh: {user: op}}}}}", "missing-key"),
    (RECIPE + f"deploy: {{hosts: {{a: {{join: {{token: {TOKEN}}}}}}}}}", "bad-value"),
]


@pytest.mark.parametrize(("text", "code"), REFUSED)
def test_a_broken_rule_is_exactly_one_error(errors, text, code):
    assert codes(errors(text)) == [code]


@pytest.mark.parametrize(
    ("text", "remarks"),
    [
        (launcher(f"{OPEN}, token: {TOKEN}") + RECIPE, []),
        (launcher(f"{OPEN}, token: {TOKEN}") + f"join: {{bin: b, token: {TOKEN.upper()}}}", []),
        (launcher(f"{OPEN}, open_admission: true") + RECIPE, []),
        (launcher(f"{OPEN}, tunnel_only: true", []) + RECIPE, []),
        (launcher(OPEN, [worker(more="tunnel: true")]) + RECIPE, []),
        (launcher(OPEN) + RECIPE + "deploy: {token_file: t}", ["token-not-at-launcher"]),
        (launcher("open_admission: true") + f"join: {{bin: b, token: {TOKEN}}}", ["token-not-at-launcher"]),
        (launcher(workers=[worker(more="ranks: []").replace("eth0", "''")]), []),
        *(
            (f"join: {{bin: b, data_source: 'sshfs://{t}'}}", [])
            for t in ("h/a b", "u@h:22:/a", "[::1]:22/a")
        ),
        (pipeline("layers: '0 : 4'", f"{SECOND}, role: draining", top=MANUAL), []),
        (pipeline("role: draining", f"{SECOND}, role: standby, standby_for: 'H1:9100'"), []),
        (pipeline("", f"{SECOND}, layers: '5:8'"), []),
        (pipeline("", f"{SECOND}, role: standby, layers: '5:8'"), ["no-effect"]),
        (pipeline(top="placement: {objective: {hop_secs: 1}}"), ["no-effect"]),
        (pipeline(top="discover: {port: 9200}"), ["no-effect"]),
        (pipeline() + "cluster: {env: {A: b}}", []),
        (pipeline() + RECIPE + "deploy: {workload: pipeline}", ["no-effect"]),
        (RECIPE + "deploy: {port: 1400}", ["no-effect"]),
        ("", ["empty-file"]),
    ],
)
def test_a_sound_file_loads(load, text, remarks):
    assert codes(load(text).notices) == remarks


@pytest.mark.parametrize(
    ("text", "setting"),
    [
        ("join: {bin: train, persist: false}", "join.persist: false"),
        ("deploy: {workload: torch}\njoin: {bin: t.py, libtorch: cu128}", "join.libtorch: cu128"),
        (pipeline("precision: f4e3m1"), "pipeline.nodes[0].precision: f4e3m1"),
        (pipeline("device: cpu+cuda"), "pipeline.nodes[0].device: cpu+cuda"),
        (pipeline("device: coreml"), "pipeline.nodes[0].device: ane"),
        (pipeline("device: vk, precision: fp8"), "pipeline.nodes[0].precision: fp8"),
        (pipeline("device: vk, precision: mixed"), "pipeline.nodes[0].precision: mixed"),
        (pipeline("device: vk", top="placement: {objective: {precision_ladder: [nvfp4]}}"), "[0]: nvfp4"),
        (pipeline(top="placement: {objective: {precision_ladder: [f4e3m1]}}"), "precision_ladder[0]: f4e3m1"),
        (pipeline(top="discover: {ssh_hosts: [a, b], ckpt_dir: /m, device: ane}"), "discover.device: ane"),
        (pipeline() + f"cluster: {{controller: {{join: {{start: auto, token: {TOKEN}}}}}}}", "join.start"),
        (pipeline().replace("org/model", "/m") + "deploy: {weights_from: hub}", "deploy.weights_from"),
        (pipeline() + "deploy: {libtorch_mirror: m}", "deploy.libtorch_mirror"),
    ],
)
def test_what_cannot_be_deployed_is_named(load, text, setting):
    cluster = load(text)
    (finding,) = unsupported(cluster)
    assert finding.cause.startswith(f"{cluster.path}:") and finding.cause.endswith(f"{setting}.")


def test_what_can_be_deployed_is_not(load):
    settings = "seq: 8\n  placement: {policy: auto, objective: {optimize: throughput, context: 64}}"
    cluster = load(pipeline("kv_cache: host", f"{SECOND}, device: metal, role: draining", top=settings))
    assert (unsupported(cluster), codes(cluster.notices)) == ([], ["no-effect"])
