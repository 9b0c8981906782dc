"""The schema, the loader and the pages say the same."""

import dataclasses
import json
from pathlib import Path

import jsonschema
import yaml

from flodl_deploy import config
from flodl_deploy.config.reference import published_schema, render
from flodl_deploy.config.schema import cluster_schema, walk

from .samples import launcher, pipeline

ROOT = Path(__file__).parents[2]


def test_the_reference_page_is_current():
    command = "python -m flodl_deploy.config.reference"
    assert (ROOT / "docs/reference.md").read_text() == render(), f"Run: {command}"


def test_the_published_schema_has_the_keys_of_every_workload():
    command = "python -m flodl_deploy.config.reference"
    assert (ROOT / "schemas/cluster.schema.json").read_text() == published_schema(), f"Run: {command}"


def test_an_editor_can_use_the_schema_as_it_is():
    schema = json.loads((ROOT / "schemas/cluster.schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid(yaml.safe_load(pipeline("ssh: op@h1") + launcher() + "deploy: {env: {A: 1}}"))
    assert not validator.is_valid(yaml.safe_load(pipeline("precison: f32")))


def test_the_schemas_defaults_are_the_loaders():
    stated = {name: entry["default"] for name, entry, _ in walk(cluster_schema()) if "default" in entry}
    owners = {
        "cluster.controller.join": config.Admission,
        "cluster.workers[]": config.Worker,
        "join": config.Join,
        "join.source": config.Source,
        "pipeline": config.Pipeline,
        "pipeline.placement": config.Pipeline,
        "pipeline.nodes[]": config.Node,
        "deploy": config.Cluster,
    }
    used = {f"{at}.{f.name}": f.default for at, owner in owners.items() for f in dataclasses.fields(owner)}
    used |= {"join.devices": "all", "join.args": []}
    shared = stated.keys() & used.keys()
    assert len(shared) >= 20
    assert {name: stated[name] for name in shared} == {name: used[name] for name in shared}
