"""Check mode against the real run for a pipeline on WireGuard, for torch, for no workload, and for a bake."""

import pytest
import yaml

from tests.deploy.project import REPO, Project, node, processes

from .clusters import SECRET, training
from .support import assert_clean, assert_steps, changed_tasks, foreseen_and_done, snapshot

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(1800)]
STATE = "~/.flodl/clusters/default/hosts/$(hostname)"


def test_a_pipeline_on_the_private_network(make_bed, cache, tiny, tmp_path):
    with make_bed(2, binds={"/mnt/tiny": tiny}) as bed:
        project, (one, two) = Project(tmp_path, cache, bed), bed.hosts
        two.run("cp -r /mnt/tiny /srv/checkpoint")
        nodes = [node("h1", precision="mxfp4"), node("h2", ckpt_dir="/srv/checkpoint")]
        project.write(tiny, nodes, network="wireguard")

        checked, _ = foreseen_and_done(project)
        assert "+Type=notify" in checked.rows["h2"]["diff"] and "+layer-0" in checked.rows["h1"]["diff"]

        running = processes(one)
        one.run(
            f"""set -e
            truncate -s 100 ~/models/*/*/*/*/layer-0*
            rm {STATE}/current/env/lib/*/site-packages/numpy/version.py
            echo '# edited' >> /etc/systemd/system/flodl-default-network.service"""
        )
        two.run("truncate -s 1000 /srv/checkpoint/*.safetensors; systemctl stop flodl-default-network")
        checked, _ = foreseen_and_done(project)

        assert_steps(
            checked,
            "h1",
            "the unit of the private network: it differs",
            "numpy/version.py is missing",
            "send 1 weight file to node-9100 (lost or damaged: layer-0",
            "pack 1 weight file for",
        )
        assert "lost or damaged: /srv/checkpoint/" in checked.rows["h2"]["steps"][1]
        assert checked.notes == ["would restart: node-9100 on h2"] and processes(one) == running
        assert set(two.run("stat -c %s /srv/checkpoint/*.safetensors").stdout.split()) == {"1000"}
        assert_clean(project)
        before = snapshot(project)
        teardown = ["-i", project.file, "flodl.cluster.teardown", "--diff"]
        checked = project.run("ansible-playbook", *teardown, "--check", cwd=REPO)
        assert snapshot(project) == before
        done = project.run("ansible-playbook", *teardown, cwd=REPO)
        assert changed_tasks(checked.stdout) == changed_tasks(done.stdout) != set()


def test_torch(make_bed, torch_cache, tmp_path):
    with make_bed(1) as bed:
        project = training(bed, tmp_path, {"h1": {}}, torch_cache, workload="torch", env={"ANY": SECRET})
        content = project.content
        del content["deploy"]["libtorch_mirror"]
        content["cluster"]["controller"]["join"] = {"min_rank_start": 1, "start": "manual"}
        content["join"] = {"source": {"from": content["join"]["source"]["from"], "bin": "train.py"}}
        project.file.write_text(yaml.safe_dump(content))
        project.bed = None  # the control side has no way out
        project.cli("fetch")
        project.bed = bed

        foreseen_and_done(project)
        running = processes(bed["h1"])
        bed["h1"].run(f"truncate -s 1M {STATE}/envs/script-*/lib/*/site-packages/torch/lib/libtorch_cpu.so")
        checked, _ = foreseen_and_done(project)

        assert_steps(checked, "h1", "libtorch_cpu.so is truncated")
        assert processes(bed["h1"]) == running
        assert_clean(project)


def test_a_bake_and_a_file_with_no_workload(make_bed, tmp_path):
    with make_bed(1) as bed:
        project = training(bed, tmp_path, {"h1": {"user": "op"}})
        project.content["cluster"]["controller"]["host"] = "launcher.invalid"
        project.content["join"]["source"]["from"] = "file:///home/op/train"
        project.file.write_text(yaml.safe_dump(project.content))
        checked, _ = foreseen_and_done(project, command="image")
        assert "write /etc/systemd/system/flodl-default-image.service" in checked.rows["h1"]["steps"]
        assert_clean(project, command="image")

        project.file.write_text(
            yaml.safe_dump({"deploy": {"ssh_config": str(bed.ssh_config), "hosts": {"h1": {}}}})
        )
        waivers = tmp_path / "waivers.ini"  # with no workload the probe goes by floDl's rules
        libtorch = "/home/op/.flodl/libtorch/precompiled/cpu"
        waivers.write_text(f"[all:vars]\nflodl_probe_cpu=true\nflodl_probe_libtorch_path={libtorch}\n")
        assert_clean(project, "-i", waivers)
