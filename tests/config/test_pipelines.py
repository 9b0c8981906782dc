"""A file with several pipelines."""

import pytest

from flodl_deploy.config import load_cluster, unsupported, with_inventory

from .samples import codes, pipeline

CONTROLLER = "deploy: {controller: {host: h1}}\n"


def block(host="h1", port=9100, model="org/a", more="", node=""):
    nodes = f"[{{addr: '{host}:{port}', ssh: {host}, ckpt_dir: /m, {node}}}]"
    return f"  - {{model: {model}, nodes: {nodes}, {more}}}\n"


def listed(*blocks):
    """The first block is on line 2."""
    return "pipelines:\n" + "".join(blocks) + CONTROLLER


def test_each_block_is_a_pipeline_and_they_share_hosts(load):
    copies = block(more="names: [chat, gpt-4o]"), block("h2", more="names: ' chat '")
    cluster = load(listed(*copies, block(port=9101, model="org/b")))

    assert [one.served_as for one in cluster.pipelines] == [("chat", "gpt-4o"), ("chat",), ("org/b",)]
    assert [node.addr for node in cluster.nodes_on("h1")] == ["h1:9100", "h1:9101"]
    assert ([host.name for host in cluster.hosts], cluster.workload) == (["h1", "h2"], "pipeline")
    assert (cluster.notices, unsupported(cluster)) == ((), [])


def test_a_list_of_one_is_the_block_alone(load):
    alone = load("pipeline: " + block(more="names: chat").removeprefix("  - ") + CONTROLLER)
    assert load(listed(block(more="names: chat"))).pipelines == alone.pipelines
    assert alone.pipeline.names == ("chat",)


@pytest.mark.parametrize(
    ("second", "code", "told"),
    [
        (block(), "duplicate-address", "h1:9100 is also the addr of the node at"),
        (block("h2", model="org/b", more="names: org/a"), "conflict", "differ in their model"),
        (block("h2", more="revision: v2"), "conflict", "differ in their revision"),
        (block("h2", more="placement: {objective: {context: 9}}"), "conflict", "differ in their context"),
        (block("h2", more="names: []"), "bad-value", "pipelines[1].names cannot be"),
        (block("h2", more="names: [a, a]"), "bad-value", "repeats"),
        (block("h2", more="names: ' '"), "bad-value", "pipelines[1].names cannot be"),
        (block("h2", more="name: a"), "unknown-key", "Did you mean names?"),
        (block("h2", more="device: cpu"), "unknown-key", "pipelines[].nodes[].device"),
        (
            block("h2", more="placement: {policy: manual}"),
            "missing-key",
            "pipelines[1].nodes[0] has no layers",
        ),
        (block("h2", node="role: standby"), "no-nodes", "No node is active"),
        ("  - {model: org/b, discover: {ssh_hosts: [h1], ckpt_dir: /m}}\n", "duplicate-address", "h1:9100"),
        ("  - {model: org/b}\n", "no-nodes", "has no nodes"),
        ("  - org/b\n", "wrong-type", "pipelines[1] cannot be"),
    ],
)
def test_a_fault_in_a_later_block_is_told_with_its_line(errors, second, code, told):
    (finding,) = errors(listed(block(), second))
    assert finding.code == code and ".yml:3: " in finding.cause and told in str(finding)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (pipeline() + listed(block()), "conflict"),
        (listed(block(), block("h2")) + "cluster: {controller: {join: {discovery: true}}}", "conflict"),
        ("pipelines: []", "bad-value"),
        ("pipelines: {a: {model: org/a}}", "wrong-type"),
    ],
)
def test_what_cannot_go_with_a_list_is_refused(errors, text, code):
    assert code in codes(errors(text))


def test_a_controller_that_would_move_with_the_first_block_draws_a_notice(load):
    (notice,) = load(listed(block(), block("h2")).removesuffix(CONTROLLER)).notices
    assert (notice.code, notice.fix) == ("controller-implied", "Set deploy.controller: {host: h1}.")


def test_inventory_variables_and_unsupported_settings_reach_every_block(load):
    cluster = with_inventory(load(listed(block(), block("h2"))), {"h2": {"flodl_precision": "f64"}})

    assert [node.precision for node in cluster.nodes] == ["bf16", "f64"]
    assert "pipelines[1].nodes[0].precision" in unsupported(cluster)[0].cause


def test_a_faulty_file_still_names_the_hosts_of_every_block(write):
    cluster = load_cluster(write(listed(block(), block("h2", more="max_requests: many"))), lenient=True)
    assert [(node.host, node.ckpt_dir) for node in cluster.nodes] == [("h1", "/m"), ("h2", "/m")]
