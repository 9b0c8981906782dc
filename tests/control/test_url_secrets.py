"""A secret in a user's URL is used, and shown nowhere."""

import json
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flodl_deploy.cli.runner import Flags, _Watcher
from flodl_deploy.config import Cluster, Supply
from flodl_deploy.config.credentials import masked
from flodl_deploy.supply.direct import Direct
from flodl_deploy.supply.target import Target
from flodl_deploy.supply.wheelhouses import Wheelhouses
from flodl_modules.module_utils.base.diffs import MASK, diff_of, hide_url_secrets
from flodl_modules.module_utils.base.findings import Refusal, refuse
from flodl_modules.module_utils.script.requirements import read_requirements

LINUX = Target("linux", "x86_64")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("See https://h/x.whl?token=a&sig=b==#sha256=0.", "See https://h/x.whl?token=*&sig=*#sha256=0."),
        ("'https://h/x?YWJj==': no", "'https://h/x?*': no"),
        ("Max retries with url: /x.whl?token=a (Caused", "Max retries with url: /x.whl?token=* (Caused"),
        ("https://h?mail=a@b&key=${KEY}", "https://h?mail=*&key=${KEY}"),
        ("git+https://t0ken@h/a@v1 sshfs://me:a@h/b", "git+https://*@h/a@v1 sshfs://*@h/b"),
        ("socks5://me:a/b+c@h:1080", "socks5://*@h:1080"),
        ("https://h/t/ab-12/lab", "https://h/t/*/lab"),
    ],
)
def test_only_the_secret_is_masked(text, shown):
    assert hide_url_secrets(text) == shown.replace("*", MASK)


@pytest.mark.parametrize(
    "text",
    [
        "rsync://me@h/a sshfs://[user@]host:/a@b git+https://h:8443/a@v1#main",
        '["https://h","me@h"] Is it https://h/a? CC?=cc (?=a)',
    ],
)
def test_text_without_a_secret_stays(text):
    assert hide_url_secrets(text) == text


@given(
    st.sampled_from(["{}@h/a", "me:{}@h", "h/a?{}", "h/a?b=c&d={}#e", "me:{0}@h/a?b={0}"]),
    st.text("a1%+_-.:!$'", max_size=6),
    st.sampled_from(["{}", "from {}.", "({})", "'{}': no", '["https://h?a=b","{}"]', "a @ {} ; b"]),
)
def test_no_message_log_diff_or_merged_file_shows_it(url, noise, around):
    text = around.format("https://" + url.format(f"hush{noise}hush"))
    refusal = refuse("download-failed", text, text, log=text)
    shown = [str(refusal), refusal.to_json(), diff_of("a", "", text), masked({"index": [text]}, ())]
    assert "hush" not in json.dumps(shown)
    assert hide_url_secrets(refusal.log) == refusal.log


def test_ansibles_verbose_output_does_not_show_it(capsys):
    _Watcher(Flags(verbose=1)).on_event({"stdout": 'ok: [h1] => {"from": "git+https://hush@h/a?b=hush#c"}'})
    assert f"git+https://{MASK}@h/a?b={MASK}#c" in capsys.readouterr().err


@pytest.fixture
def closed(monkeypatch):
    """A port of ours that refuses connections."""
    monkeypatch.setenv("no_proxy", "*")
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.slow
def test_pip_gets_a_requirements_query_and_its_error_does_not_show_it(tmp_path, closed):
    (tmp_path / "requirements.txt").write_text(f"a @ http://{closed}/a-1-py3-none-any.whl?token=hush")
    direct, said = Direct.parse(*read_requirements(tmp_path)), []
    with pytest.raises(Refusal) as caught:
        direct.make_wheel(tmp_path, LINUX, 120, said.append)

    assert direct.url.endswith("?token=hush")
    assert f": /a-1-py3-none-any.whl?token={MASK}" in caught.value.log
    assert f"token={MASK}" in said[0] and "hush" not in str(caught.value)


def test_a_conda_channels_error_does_not_show_it(tmp_path, monkeypatch):
    monkeypatch.setenv("FLODL_HOME", str(tmp_path))
    cluster = Cluster(tmp_path / "file", supply=Supply(conda_channel="https://me:hush@[/t/hush/lab"))
    with pytest.raises(Refusal, match="no-standalone-python") as caught:
        Wheelhouses(cluster, print).python(LINUX)
    assert "hush" not in str(caught.value)
