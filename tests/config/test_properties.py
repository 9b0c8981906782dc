"""Whatever a file holds, it loads or is refused with its place: never a traceback."""

import contextlib
import copy
import json
import re

import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from flodl_deploy.config import HOST_VARIABLES, looks_like_cluster_file, unsupported, with_inventory
from flodl_deploy.config.schema import cluster_schema, walk
from flodl_modules.module_utils.base.findings import Refusal

from .samples import TOKEN, launcher, pipeline, worker

quick = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))

OVERRIDES = "deploy: {controller: {host: c, ssh: c}, hosts: {h1: {ssh: {user: a}, join: {ssh: {port: 1}}}}"
TEXTS = [
    pipeline("ssh: h1, layers: '0:4'", "addr: 'h2:1', role: standby", top="placement: {policy: manual}")
    + OVERRIDES
    + ", workload: pipeline}",
    launcher(f"token: {TOKEN}", [worker("h1", "ssh: {target: t}"), worker("w2")])
    + "join: {source: {from: 'file:///s'}, ssh: {target: t}}\n"
    + OVERRIDES
    + "}",
]
TOML = 'model = "m"\n[placement]\npolicy = "auto"\n[[node]]\naddr = "a:1"\nckpt_dir = "/m"\n'
PATHS = [
    [0 if part == "0" else part for part in name.replace("[]", ".0").replace("<name>", "h1").split(".")]
    for name, _, _ in walk(cluster_schema())
]
PATHS += [["pipeline", "nodes", 0], ["cluster", "workers", 0], ["deploy", "hosts", "h1"]]
KEYS = sorted({str(path[-1]) for path in PATHS})
scalars = st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | st.text(max_size=6)
scalars |= st.sampled_from(["h1", "h1:1", "[::1]", "::", "0:4", "all", "torch", "flodl", "~x/a", "standby"])
values = st.recursive(
    scalars,
    lambda v: st.lists(v, max_size=2) | st.dictionaries(st.sampled_from(KEYS), v, max_size=2),
    max_leaves=4,
)


def loads_or_is_refused(load, text, name):
    try:
        cluster = load(text, name)
    except Refusal as refusal:
        findings = refusal.findings
    else:
        json.dumps(cluster.merged, allow_nan=False)
        findings = (*cluster.notices, *unsupported(cluster))
    assert all(re.match(r"/.*:[1-9]\d*: ", finding.cause) and finding.fix for finding in findings)


@settings(quick, max_examples=200)
@given(st.sampled_from(TEXTS), st.lists(st.tuples(st.sampled_from(PATHS), values), min_size=1, max_size=3))
def test_any_value_under_any_key(load, text, changes):
    data = yaml.safe_load(text)
    for path, value in changes:
        with contextlib.suppress(TypeError, AttributeError, IndexError):
            block = data
            for key in path[:-1]:
                block = block[key] if isinstance(block, list) else block.setdefault(key, {})
            block[path[-1]] = copy.deepcopy(value)
    loads_or_is_refused(load, json.dumps(data), "c.json")


@settings(quick, max_examples=300)
@given(
    st.sampled_from(
        [(TEXTS[0], "c.yml"), (TOML, "c.toml"), (json.dumps(yaml.safe_load(TEXTS[1])), "c.json")]
    ),
    st.integers(0, 400),
    st.integers(0, 5),
    st.binary(max_size=3) | st.text("{}[]:,&*!|>'\"%#-?=.\\\n\t ", max_size=4).map(str.encode),
)
def test_any_damage_to_the_bytes(load, tmp_path, sample, start, length, junk):
    data, name = sample[0].encode(), sample[1]
    start %= len(data)
    loads_or_is_refused(load, data[:start] + junk + data[start + length :], name)
    assert looks_like_cluster_file(tmp_path / name) in (True, False)


@quick
@given(st.sampled_from(TEXTS), st.dictionaries(st.sampled_from(HOST_VARIABLES), values, max_size=2))
def test_any_inventory_variable(load, text, variables):
    cluster = load(text)
    try:
        assert len(with_inventory(cluster, {"h1": variables}).hosts) == len(cluster.hosts)
    except Refusal as refusal:
        assert all(finding.cause.startswith("Inventory host h1: ") for finding in refusal.findings)


@quick
@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0")))
def test_any_text_reaches_the_host_unchanged(load, text):
    data = {"deploy": {"hosts": {"a": {"env": {"A": text}}}}}
    for name, dumped in (("c.yml", yaml.safe_dump(data)), ("c.json", json.dumps(data))):
        assert load(dumped, name).hosts[0].env == {"A": text}
