"""What --limit may change in a torch cluster whose controller is on h1."""

import json

import pytest
import yaml

from flodl_deploy.config import load_cluster
from flodl_deploy.workloads.torch import manifest_for, require_whole
from flodl_modules.module_utils.base.findings import Refusal


@pytest.fixture
def limited(tmp_path):
    def cluster(hosts=("h1", "h2"), args=(), **deploy):
        content = {
            "cluster": {"controller": {"host": "h1", "path": "/srv"}, "workers": []},
            "join": {"bin": "/srv/train.py", "args": list(args)},
            "deploy": {"workload": "torch", "hosts": {name: {} for name in hosts}, **deploy},
        }
        (tmp_path / "fdl.cluster.yml").write_text(yaml.safe_dump(content))
        return load_cluster(tmp_path / "fdl.cluster.yml")

    def limited(names, token="old", **changes):
        old, new = cluster(), cluster(**changes)
        outsiders = {
            host.name: {
                "agents": {"join": {}},
                "manifest": json.loads(json.dumps(manifest_for(old, host, "old"))),
            }
            for host in old.hosts
            if host.name not in names
        }
        planned = {name: {"manifest": manifest_for(new, new.host(name), token)} for name in names}
        require_whole(new, planned, outsiders, token)

    return limited


@pytest.mark.parametrize(
    ("allowed", "refused", "changes", "what"),
    [
        (["h1", "h3"], ["h3"], {"hosts": ["h1", "h2", "h3"]}, "which hosts may join"),
        (["h1", "h2"], ["h2"], {"args": ["--steps", "9"]}, "the script and its arguments"),
        (["h1", "h2"], ["h1"], {"port": 1400}, "controller"),
        (["h1", "h2"], ["h2"], {"token": "new"}, "token"),
    ],
)
def test_a_change_is_refused_unless_the_limit_has_all_who_must_share_it(
    limited, allowed, refused, changes, what
):
    limited(["h2"], env={"ANY": "1"})
    limited(allowed, **changes)
    with pytest.raises(Refusal, match=f"agree on: {what}. .limit-splits-cluster"):
        limited(refused, **changes)
