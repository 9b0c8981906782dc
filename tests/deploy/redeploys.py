"""Redeploys of a pipeline under traffic, for any cluster with its controller on h1 and a node on h2."""

import contextlib
import json
import re

import yaml

from tests.bed.process import wait_until

from .project import states

OWN_KEY = "a-key-of-my-very-own"
BREAKS_A_NODE = {"TORCH_LOGS": "no-such-log"}
BREAKS_THE_CONTROLLER = {"PROMETHEUS_MULTIPROC_DIR": "/no/such/folder"}
STATE = "/{root,home/op}/.flodl/clusters/*/hosts/$(hostname)"
# One client streams without a pause on one connection, and one comes afresh each time. Neither tries again.
TRAFFIC = """
import http.client, json, os, sys, threading, time
place, key, model = sys.argv[1:]
def ask(connection, tokens):
    body = {"model": model, "prompt": "Hi", "max_tokens": tokens, "temperature": 0, "stream": True}
    connection.request("POST", "/v1/completions", json.dumps(body), {"Authorization": "Bearer " + key})
    response = connection.getresponse()
    return response.status, response.read().endswith(b"data: [DONE]\\n\\n")
def client(kept, tokens, pause):
    while not os.path.exists("/tmp/traffic.stop"):
        began = time.monotonic()
        try:
            outcome = ask(kept or http.client.HTTPConnection(place, timeout=400), tokens)
        except Exception as error:
            outcome = repr(error), False
        os.write(1, (json.dumps([*outcome, time.monotonic() - began]) + "\\n").encode())
        time.sleep(pause if outcome[1] else 1)
threading.Thread(target=client, args=(None, 1, 0.5)).start()
client(http.client.HTTPConnection(place, timeout=400), 60, 0)
"""


def _address(project):
    told = project.bed["h1"].run(f"cat {STATE}/current/release.json", check=False).stdout
    return "{address}:{port}".format(**json.loads(told)["controller"])


@contextlib.contextmanager
def traffic(project, model):
    """Every request that is sent during the block must be answered in full, and some must have been held."""
    host = project.bed["h1"]
    host.write("/tmp/traffic.py", TRAFFIC)
    host.run(
        "rm -f /tmp/traffic.stop /tmp/traffic.log; systemd-run --collect --unit traffic "
        "-p StandardOutput=file:/tmp/traffic.log "
        f"python3 /tmp/traffic.py {_address(project)} {OWN_KEY} {model}"
    )
    try:
        yield
    finally:
        host.run("touch /tmp/traffic.stop")
    wait_until(
        lambda: host.run("sleep .1; systemctl -q is-active traffic", check=False).returncode, "clients"
    )
    outcomes = list(map(json.loads, host.run("cat /tmp/traffic.log; rm /tmp/traffic.*").stdout.splitlines()))
    kinds = {(status, whole) for status, whole, _ in outcomes}
    assert kinds == {(200, True)}, kinds
    log = host.run(f"cat {STATE}/logs/controller.log", check=False).stdout
    assert int(re.findall(r"Answering the (\d+) request", log)[-1]) == 2
    print(f"{len(outcomes)} answers; the longest took {max(seconds for *_, seconds in outcomes):.1f} s")


def records(project):
    files = project.home.glob("clusters/*/control/*/*")
    return {file.name: file.read_text() for file in files if file.name.startswith(("token", "access"))}


def active(project):
    """Each host's release."""
    links = f"for h in {STATE}; do readlink $h/current; done; true"
    return [project.bed[name].run(links).stdout for name in ("h1", "h2")]


@contextlib.contextmanager
def edited(project, host, env):
    before = project.file.read_text()
    content = yaml.safe_load(before)
    content["deploy"].setdefault("hosts", {}).setdefault(host, {})["env"] = env
    project.file.write_text(yaml.safe_dump(content))
    try:
        yield
    finally:
        project.file.write_text(before)


def change_the_token(project, model, *flags):
    old, before = records(project), active(project)

    with traffic(project, model):
        verdict = project.json("up", "--new-token", *flags)

    new = records(project)
    assert verdict["serving"] and set(states(verdict).values()) == {"joined"}
    assert new.keys() == {"token", "access.json"} and new["token"] != old["token"]
    assert all(one != other for one, other in zip(active(project), before, strict=True))
    assert project.json("generate", "--raw", "--max-tokens", 1, "Hi")["token_ids"]
    (access,) = project.home.glob("clusters/*/control/*/access.json")
    access.write_text(old["access.json"])
    assert "[wrong-token]" in project.cli("generate", "--raw", "Hi", expect=2).stderr
    access.write_text(new["access.json"])


def fail_and_roll_back(project, model, host, env, *flags):
    """A new token, and a variable that keeps a service of `host` from starting."""
    before = records(project), active(project)

    with edited(project, host, env), traffic(project, model):
        done = project.cli("up", "--json", "--new-token", *flags, expect=1)

    verdict = json.loads(done.stdout)
    (value,) = env.values()
    assert states(verdict)[host] == "failed" and value in done.stderr, done.output
    assert verdict["serving"] and "h1" in verdict["restored"] and "[rolled-back]" in verdict["notes"][0]
    assert "The old token still holds" in verdict["notes"][0]
    assert (records(project), active(project)) == before
    assert "is staged, and not active" in project.json("status")["pending"][0]["what"]
