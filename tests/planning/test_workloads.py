"""A workload is one folder: nothing else lists the workloads, or compares their names."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import jsonschema
import pytest

import flodl_runtime
from flodl_deploy.cli.views import view_of
from flodl_deploy.config.schema import FILE, GENERATED
from flodl_deploy.config.workloads import WORKLOADS
from flodl_modules.module_utils.base.account import service_account
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.layout import APP, Layout
from flodl_modules.module_utils.base.site import Site
from flodl_modules.module_utils.deploy import standing
from flodl_modules.module_utils.deploy.services import ensure_services, remove_services
from flodl_modules.module_utils.deploy.standing import await_admission, glance, host_standing
from flodl_modules.module_utils.deploy.survey import survey
from flodl_modules.module_utils.install.release import ensure_release
from flodl_modules.module_utils.system.services import PROCESS
from flodl_modules.module_utils.teardown.purge import Purge

ROOT = Path(__file__).parents[2]
# Run in a copy of the library that has one more folder.
CONTROL_NODE = """
import json, pathlib, sys
from flodl_deploy.cli.commands import status
from flodl_deploy.config import load_cluster, reference

cluster = load_cluster(pathlib.Path("fdl.cluster.yml"))
view = status.view_of(cluster.workload)
assert "flodl_deploy.workloads" not in sys.modules, "`status` has imported the planners"

from flodl_deploy.refusals import refusals_of
from flodl_deploy.supply.app import pack
from flodl_deploy.workloads import WORKLOADS, app_upload, base, workload_of

inputs = base.PlanInputs({"a": json.load(sys.stdin)}, {}, [], {}, None, None, None, {}, print, None)
pathlib.Path("hello.pyz").write_bytes(b"".join(app_upload(cluster, print).parts))
pathlib.Path("torch.pyz").write_bytes(b"".join(pack(WORKLOADS["torch"].services, {}).parts))
found = {
    "findings": [one.cause for one in (*cluster.notices, *refusals_of(cluster))],
    "plan": workload_of(cluster).plan(cluster, inputs),
    "schema": json.loads(reference.published_schema()),
    "is_good": view.is_good({"hosts": [{"state": "joined"}]}),
}
json.dump(found, sys.stdout)
"""


def test_each_workload_can_be_shown():
    assert all(callable(view.show) and callable(view.is_good) for view in map(view_of, WORKLOADS))


def test_the_workloads_ship_exactly_the_services_of_the_runtime():
    mains = Path(flodl_runtime.__path__[0]).glob("*/__main__.py")
    shipped = {one for traits in WORKLOADS.values() for one in traits.services if ".workloads." not in one}
    assert shipped == {f"flodl_runtime.{main.parent.name}" for main in mains}


def test_no_workload_takes_a_key_of_deploy_that_another_owns():
    published = json.loads(FILE.read_text())["properties"]["deploy"]["properties"]
    shared = [key for key, rules in published.items() if GENERATED not in rules]
    keys = Counter([*shared, "workload", *(key for traits in WORKLOADS.values() for key in traits.keys)])
    assert [key for key in keys if keys[key] > 1] == []


def test_nothing_compares_or_lists_the_names_of_workloads():
    name = rf"""["']({"|".join(WORKLOADS)})["']"""
    compared = rf"workload\b.{{0,20}}(==|!=|\bin\b) *[(\[{{]?(None, )?{name}|{name} *(==|!=).*workload"
    listed = rf"{name}(?:,|:.*,)\s*(?!.\1){name}"  # in a sequence, or as the keys of a table
    files = [
        file
        for folder in ("flodl_deploy", "flodl_modules", "flodl_runtime", "roles", "playbooks", "schemas")
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".yml", ".json") and file.name != "state.schema.json"  # our controllers'
    ]
    texts = {file: re.sub(r".*x-generated-from.*", "", file.read_text()) for file in files}
    found = [
        (file.name, m[0])
        for file in files
        for rule in (compared, listed)
        for m in re.finditer(rule, texts[file])
    ]
    assert not found, "Ask `cluster.traits`, and give `Traits` a field if none fits."


@pytest.mark.slow
def test_one_more_folder_is_loaded_planned_shipped_run_checked_and_purged(tmp_path, monkeypatch):
    library = shutil.copytree(ROOT / "flodl_deploy", tmp_path / "flodl_deploy")
    shutil.copytree(Path(__file__).with_name("hello"), library / "workloads/hello", dirs_exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    content = {"deploy": {"workload": "hello", "hosts": {"a": {}}, "hello_port": port, "max_tries": 2}}
    (tmp_path / "fdl.cluster.yml").write_text(json.dumps(content))
    account = service_account(None)
    site = Site("default", "a", account, Layout.of(account, str(tmp_path / "home"), "default", "a"))
    layout = site.layout

    answer = subprocess.check_output(
        [sys.executable, "-c", CONTROL_NODE],
        input=json.dumps({**survey(site, []), "findings": []}).encode(),
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
    )

    found = json.loads(answer)
    (unused,) = found["findings"]
    assert "deploy.max_tries is not used, because the workload is hello" in unused
    assert found["is_good"] and jsonschema.Draft202012Validator(found["schema"]).is_valid(content)
    own, other = (
        [name for name in zipfile.ZipFile(tmp_path / app).namelist() if "/hello/" in name]
        for app in ("hello.pyz", "torch.pyz")
    )
    assert len(own) == 4 and not other  # host/, and an empty __init__.py around it

    work = found["plan"]["hosts"]["a"]
    layout.incoming.mkdir(parents=True)
    shutil.copy(tmp_path / "hello.pyz", layout.incoming / "app")
    ensure_release(layout, account, work["manifest"], {APP: "app"}, check=False)
    try:
        ensure_services(site, work["release"], PROCESS, check=False)
        assert await_admission(layout, 120, None)["state"] == "joined"
        settings = layout.current / "hello.json"
        settings.write_text(json.dumps({**json.loads(settings.read_text()), "text": "other"}))
        assert glance(layout, None) is None and host_standing(layout)["state"] == "failing"
        assert "it answers with another text." in host_standing(layout)["fault"]["cause"]
        monkeypatch.setattr(standing, "CHECK_LIMIT", 0.5)
        monkeypatch.setattr(standing, "_RUN", "import time\nwhile not time.sleep(0.01): print(flush=True)")
        assert "gave no answer in 0.5 s" in host_standing(layout)["fault"]["cause"]
    finally:
        remove_services(site, check=False)
    assert host_standing(layout)["state"] == "stopped"
    with pytest.raises(Refusal, match="service-died"):
        await_admission(layout, 120, None)
    assert layout.log("hello").exists()
    Purge(site, check=False).run()
    assert not layout.log("hello").parent.exists()
