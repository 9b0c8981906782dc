"""Each thing that floDl's real launcher was seen to do, and what `up`, `status`, `start` and `down` say then.

The tests share one deploy. h1 dials through a tunnel, h2 dials directly, and h3 has the launcher.
"""

import json

import pytest
import yaml

from benchmarks.converge.lab import TOKEN, open_lab
from tests.bed.process import wait_until
from tests.deploy.project import Project, states

pytestmark = pytest.mark.hosts
BOTH = ["h1", "h2"]
FOLDER = ".flodl/clusters/lab/hosts/*"


@pytest.fixture(scope="module")
def lab(make_bed):
    with open_lab(2) as lab:
        yield lab


@pytest.fixture(scope="module")
def project(lab, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("launcher"), None, lab.bed)
    content = yaml.safe_load(lab.cluster_file("lab", lab.hosts).read_text())
    del content["join"]["data_source"]
    content["deploy"]["hosts"]["h1"] = {"join": {"ssh": content["join"].pop("ssh"), "sig_probe": False}}
    content["deploy"]["hosts"]["h1"]["join"]["controller"] = "127.0.0.1:1337"
    project.file.write_text(yaml.safe_dump(content))
    lab.far.run("systemctl stop launcher")
    project.first = project.json("up")
    return project


def news(host):
    return json.loads(host.run(f"cat {FOLDER}/run/join.progress").stdout)


def log(host):
    return host.run(f"cat {FOLDER}/logs/join.log").stdout


def until(hosts, condition):
    wait_until(lambda: all(condition(news(host)) for host in hosts), "the agents", 120)


def rests(told):
    return told["phase"] == "resting" and not told["fault"]


def is_refused(told):
    return told["phase"] == "resting" and told["fault"]


def close_window(lab):
    lab.far.run("systemctl stop launcher", check=False)
    until(lab.hosts, rests)


def open_window(lab, rank="", **options):
    close_window(lab)
    for host in lab.hosts:
        host.write("/srv/rank", rank)
    lab.launch(address="0.0.0.0", **options)
    until(lab.hosts, lambda told: told.get("admitted"))


def start_by_hand(lab):
    assert "armed" in lab.far.run("curl -sf -X POST http://127.0.0.1:1337/start").stdout


def await_end(lab):
    wait_until(lambda: lab.far.run("systemctl is-active launcher", check=False).returncode, "the run", 120)
    until(lab.hosts, rests)


def newest(status):
    return {run["host"]: run for run in status["runs"]}


def faults(status):
    return {host["host"]: host["fault"] for host in status["hosts"] if host["fault"]}


def test_with_no_launcher_up_and_status_say_dialing_and_the_log_is_quiet(lab, project):
    until(lab.hosts, rests)
    status = project.json("status")

    assert states(project.first) == states(status) == dict.fromkeys(BOTH, "dialing")
    assert (status["launcher"], status["runs"]) == (None, [])
    assert [host.name for host in lab.hosts if "cluster agent" in log(host)] == []


def test_admitted_hosts_start_through_the_tunnel_and_end_a_clean_run(lab, project):
    open_window(lab, "echo loss 0.1")

    assert project.json("start") == {"armed": True, "joined_ranks": 2, "min_rank_start": 1}

    await_end(lab)
    runs = newest(project.json("status"))
    assert [(runs[name]["outcome"], runs[name]["ranks"][0]["exit"]) for name in BOTH] == [("clean", 0)] * 2
    assert runs["h1"]["lines"][0].endswith("] loss 0.1")


def test_a_run_whose_ranks_all_panic_is_degraded_though_all_exit_0(lab, project):
    open_window(lab, "echo panicked at main.rs:7; exit 101")
    start_by_hand(lab)
    await_end(lab)

    printed = project.cli("status", expect=1).stdout

    rows = [line.split() for line in printed.splitlines() if " degraded " in line]
    assert [(row[1], row[-1]) for row in rows] == [("h1", "101"), ("h2", "101")]
    assert printed.count("panicked at main.rs:7") == 2


def test_a_run_whose_launcher_goes_away_has_failed_and_a_reboot_fails_it_too(lab, project):
    open_window(lab, "exec sleep 600")
    start_by_hand(lab)
    for host in lab.hosts:
        host.run(f"until grep -q running {FOLDER}/state/runs.json; do sleep .1; done", timeout=120)
    lab.hosts[1].kill()
    lab.hosts[1].boot()
    close_window(lab)

    runs = newest(project.json("status", expect=1))

    assert [runs[name]["outcome"] for name in BOTH] == ["failed", "failed"]
    assert "torn down: controller closed the join connection" in runs["h1"]["cause"]
    assert "the host went down" in runs["h2"]["cause"]


def test_a_stopped_member_stays_listed_so_down_warns_and_start_and_up_refuse(lab, project):
    open_window(lab)

    assert "[window-spoiled]" in project.cli("down", "--limit", "h1").stderr

    assert "h1 is a member" in project.cli("start", expect=1).stderr
    assert project.refused("--limit", "h1")[0] == {"h1": ["already-joined"]}
    status = project.json("status", expect=1)
    assert (states(status), status["gone"]) == ({"h1": "refused", "h2": "joined"}, ["h1"])
    assert "start it again" in faults(status)["h1"]["fix"]
    assert (status["launcher"]["phase"], lab.seen()["refusals"]) == ("staging", 0)


def test_a_wrong_token_is_named_and_that_window_is_not_dialled_again(lab, project):
    close_window(lab)
    lab.launch(TOKEN[::-1], address="0.0.0.0")
    until(lab.hosts, is_refused)

    status = project.json("status", expect=1)

    assert states(status) == dict.fromkeys(BOTH, "refused")
    assert all("wrong token" in fault["cause"] for fault in faults(status).values())
    assert lab.seen()["refusals"] == 2


def test_another_model_is_refused_until_the_signature_is_the_windows(lab, project):
    close_window(lab)
    other = {"host": "other", "salt_hex": TOKEN, "model_sig_hex": "8".zfill(64)}
    lab.hosts[1].run("systemctl kill -s STOP flodl-lab-h2-join")
    lab.launch(address="0.0.0.0")
    lab.far.run(
        f"exec 3<>/dev/tcp/127.0.0.1/1337; echo JOIN {json.dumps(other).encode().hex()} >&3; read <&3"
    )
    lab.hosts[1].run("systemctl kill -s CONT flodl-lab-h2-join")
    until(lab.hosts[1:], is_refused)

    codes, said = project.refused("--limit", "h2")

    assert codes == {"h2": ["not-admitted"]} and "model mismatch" in said
    lab.hosts[1].write("/srv/model", "8")
    assert states(project.json("up", "--limit", "h2")) == {"h2": "joined"}
