"""The parsers, the ssh options and the edit of authorized_keys, with this machine's own ssh and sh."""

import base64
import contextlib
import os
import pwd
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flodl_deploy.access.far_end import Reply, script, trusted_here
from flodl_deploy.access.lines import fallback, line_for
from flodl_modules.module_utils.access.keys import ensure_keys, ensure_known_hosts, public_keys
from flodl_modules.module_utils.access.needs import needs_of
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.remote import Remote, ssh_options

NEEDS = needs_of({"data_source": "sshfs://op@far.invalid:2222/data"})


@pytest.mark.parametrize(
    ("url", "remote"),
    [
        ("sshfs://op@nas:/a b", Remote("nas", "op", None, "/a b")),
        ("sshfs://nas/a:b@c", Remote("nas", None, None, "/a:b@c")),
        ("sshfs://a@b.org@nas:2222/a", Remote("nas", "a@b.org", 2222, "/a")),
        ("rsync://op@[::1]:2222:/a", Remote("::1", "op", 2222, "/a")),
        ("git+ssh://git@hub:22/a%20b.git#v1", Remote("hub", "git", 22, "/a b.git")),
        ("git+https://hub/a.git#v1", None),
        ("file:///a", None),
    ],
)
def test_each_spelling_of_a_target_is_read(url, remote):
    assert Remote.of_url(url) == remote


@given(st.text("ab@:/[]-2 \n%\"'", max_size=16))
def test_a_target_is_refused_or_survives_its_own_spelling(text):
    with contextlib.suppress(ValueError):
        remote = Remote.parse(text)
        assert Remote.parse(remote.spec) == Remote(remote.host, remote.user, None, remote.path)
        assert remote.spec.isprintable() and not remote.spec.startswith("-")


def settings(options):
    command = [*Remote("far.invalid", port=2222).ssh(options), "-F", os.devnull, "-G", "far.invalid"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


def test_ssh_takes_the_users_options_first_and_our_files_whatever_their_names(tmp_path):
    keys = tmp_path / 'a "b" 100%'
    assert not any("IdentityFile" in option for option in ssh_options(keys, "data", None, []))
    ensure_keys(keys, NEEDS, check=False)
    ensure_known_hosts(keys, NEEDS, {"data": ["ssh-ed25519 AAAA"]}, [], check=False)

    ours = settings(ssh_options(keys, "data", None, ["ConnectTimeout 3"]))
    theirs = settings(ssh_options(keys, "data", "/their key", []))

    assert {"connecttimeout 3", "batchmode yes", "port 2222", "identityagent none"} <= set(ours)
    assert f"identityfile {keys}/data".replace("%", "%%") in ours  # ssh expands it later
    assert any(line.startswith(f"userknownhostsfile {keys}/known_hosts ") for line in ours)
    assert [line for line in theirs if line.startswith("identityfile")] == ["identityfile /their key"]


def test_a_key_is_kept_unless_it_is_damaged(tmp_path):
    ensure_keys(tmp_path, NEEDS, check=False)
    first = public_keys(tmp_path, NEEDS)
    (tmp_path / "data").chmod(0o644)
    assert ensure_keys(tmp_path, NEEDS, check=False) == [f"protect {tmp_path}/data"]
    assert public_keys(tmp_path, NEEDS) == first

    (tmp_path / "data").write_text("cut short")
    ensure_keys(tmp_path, NEEDS, check=False)
    assert public_keys(tmp_path, NEEDS)["data"] != first["data"]


def test_host_keys_are_replaced_when_learned_and_kept_when_not(tmp_path):
    for learned in (["ssh-ed25519 OLD"], ["ssh-ed25519 NEW"]):
        assert ensure_known_hosts(tmp_path, NEEDS, {"data": learned}, [], check=False)

    assert ensure_known_hosts(tmp_path, NEEDS, {"data": []}, [], check=False) == []
    assert (tmp_path / "known_hosts").read_text() == "[far.invalid]:2222 ssh-ed25519 NEW\n"


def test_only_keys_that_the_control_node_trusts_are_handed_on(tmp_path):
    ensure_keys(tmp_path, NEEDS, check=False)
    good, file = public_keys(tmp_path, NEEDS)["data"], tmp_path / "known hosts"
    file.write_text(f"far.invalid {good}\nother.invalid {key(1)}\n")
    subprocess.run(["ssh-keygen", "-H", "-f", file], capture_output=True, check=True)
    options = ["-F", os.devnull, "-o", f'UserKnownHostsFile="{file}"', "--"]

    assert trusted_here([*options, "far.invalid"]) == {good}
    assert trusted_here([*options, "unknown.invalid"]) == set()


def test_a_host_cannot_put_more_than_a_key_in_its_line():
    with pytest.raises(Refusal, match="bad-key"):
        line_for(NEEDS[0], f"{key(1)}\n{key(2)}", "lab", "h1")


def test_a_far_end_without_our_relay_forwards_to_the_controller_alone():
    (need,) = needs_of({"tunnel": "hop", "controller": "[::1]:1400"})

    assert fallback(line_for(need, key(1), "lab", "h1")) == (
        'restrict,port-forwarding,permitopen="[::1]:1400",permitlisten="NONE:1",command="false"'
        f" {key(1)} flodl-deploy:lab:h1:tunnel"
    )


def key(number):
    blob = b"\0\0\0\x0bssh-ed25519\0\0\0\x20" + bytes([number]) * 32
    return "ssh-ed25519 " + base64.b64encode(blob).decode()


def edit(home, lines, check=False, path=os.defpath):
    text = script(pwd.getpwuid(os.geteuid()).pw_name, lines, check=check)
    env = {"HOME": str(home), "PATH": path}
    done = subprocess.run(["/bin/sh", "-s"], input=text, capture_output=True, text=True, env=env)
    return Reply.read(done.stdout, done.stderr)


@pytest.mark.parametrize("flock", [True, False], ids=["with flock", "without"])
def test_hosts_that_edit_at_once_lose_no_line(tmp_path, flock):
    tools = tmp_path / "bin"
    tools.mkdir()
    for name in ("sh id cat grep mkdir rmdir sleep touch cp mv sync" + " flock" * flock).split():
        (tools / name).symlink_to(f"/bin/{name}")
    lines = {key(number): line_for(NEEDS[0], key(number), "lab", f"h{number}") for number in range(6)}

    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda one: edit(tmp_path, {one: lines[one]}, path=str(tools)), lines))

    assert [(reply.changed, reply.failure) for reply in replies] == [(True, None)] * 6
    assert sorted((tmp_path / ".ssh/authorized_keys").read_text().splitlines()) == sorted(lines.values())
    assert not edit(tmp_path, lines).changed


def test_a_widened_line_is_narrowed_again_through_a_link(tmp_path):
    (tmp_path / ".ssh").mkdir()
    real, line = tmp_path / "real", line_for(NEEDS[0], key(1), "lab", "h1")
    real.write_text(f"{key(1)} wide\n{key(2)} theirs")
    real.chmod(0o640)
    (tmp_path / ".ssh/authorized_keys").symlink_to(real)

    assert edit(tmp_path, {key(1): line}, check=True).changed and "wide" in real.read_text()
    assert edit(tmp_path, {key(1): line}).changed
    assert real.read_text() == f"{key(2)} theirs\n{line}\n" and real.stat().st_mode & 0o777 == 0o640
