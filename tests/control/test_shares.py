"""Hosts that download their own share, from the control node's orders to the files on a host."""

import hashlib
import socket

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from flodl_deploy.config import Supply
from flodl_deploy.supply.models.shares import Share, is_direct
from flodl_modules.module_utils.base import download
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.install import hub as host_side
from flodl_modules.module_utils.install.hub import Downloader
from flodl_modules.module_utils.probe.survey import survey
from tests.runtime.test_adapters import edit, make_adapter

from .hub import FakeHub
from .test_models import code_of, download_all, open_source, weight_bytes

pytestmark = pytest.mark.slow
SOME = ["layer-2", "layer-3"]


def share_of(units=None, how="hub", model="lab/tiny"):
    source = open_source(model)
    return Share(source, units or list(source.model.units), Supply(weights_from=how))


def deliver(share, folder, stall=20):
    """As the action does. Returns each unit's bytes."""
    folder.mkdir(exist_ok=True)
    found, downloader = {}, Downloader(folder, share.authorization(), stall)
    for batch in share.batches():
        order, uploads = share.order(batch)
        for upload in uploads:
            (folder / upload.sha256).write_bytes(upload.read(0, upload.size))
        hashes = downloader.run(order)
        for unit in batch.ready:
            file = folder / hashes[share.key(unit)]
            found[unit] = file.read_bytes()
            assert hashlib.sha256(found[unit]).hexdigest() == file.name
            file.unlink()
    assert not list(folder.iterdir())
    return found


def sent_by_control_node(model, units):
    source, found = open_source(model), {}
    for unit in units:
        with source.unit(unit, 0) as upload:
            found[unit] = upload.read(0, upload.size)
    return found


@pytest.fixture
def waits(monkeypatch):
    slept = []
    monkeypatch.setattr(download, "time", type("Clock", (), {**vars(download.time), "sleep": slept.append}))
    return slept


def test_a_host_reads_only_its_units_and_is_told_that_no_hash_covers_them(hub, sharded, tmp_path):
    share = share_of(["layer-2"])
    hub.sent = 0

    assert deliver(share, tmp_path / "in") == sent_by_control_node(sharded, ["layer-2"])

    assert hub.sent == sum(at.stop - at.start for at in share.source.model.units["layer-2"].values())
    warning = share.warning("h1")
    assert (warning.code, warning.hosts) == (
        "weights-unchecked",
        ("h1",),
    ) and "hub-whole-files" in warning.fix
    assert not list(share.source.model.folder.glob("model-*"))


@settings(max_examples=12, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data(), st.sampled_from(["hub", "hub-whole-files"]))
def test_any_share_is_the_control_nodes_and_waits_for_its_files(
    hub, sharded, tmp_path, monkeypatch, data, how
):
    monkeypatch.setattr("flodl_deploy.supply.models.shares.RAW_BATCH", 1)
    monkeypatch.setattr("flodl_deploy.supply.models.source.Source.known_hashes", lambda self: {})
    model = open_source().model
    units = data.draw(st.lists(st.sampled_from(list(model.units)), min_size=1, unique=True))
    share, checked = share_of(units, how), set()
    every = {file for batch in share.batches() for file in batch.files}
    for batch in share.batches():
        checked |= set(batch.files)
        assert every.intersection(model.files_of(batch.ready)) <= checked
    assert (share.warning("h") is None) == (every == set(model.files_of(units)))
    assert max(map(model.unit_size, units)) <= share.most_unpacked() <= sum(map(model.unit_size, units))

    for unit, content in deliver(share, tmp_path / "in").items():
        parts = [(sharded / at.file).read_bytes()[at.start : at.stop] for at in model.units[unit].values()]
        assert content.endswith(b"".join(parts)) and len(content) == model.unit_size(
            units.pop(units.index(unit))
        )
    assert not units


@pytest.mark.parametrize(("units", "how"), [(None, "hub"), (SOME, "hub-whole-files"), (SOME, "known")])
def test_a_wrong_byte_is_found_wherever_no_warning_is_given(hub, sharded, tmp_path, units, how):
    if how == "known":
        download_all(source := open_source())
        source.learn_hashes(SOME, print)
    share = share_of(units, "hub" if how == "known" else how)
    assert share.warning("h1") is None
    at, hub.folder = next(iter(share.source.model.units["layer-2"].values())), tmp_path / "tampered"
    hub.folder.mkdir()
    for file in sharded.iterdir():
        data = bytearray(file.read_bytes())
        if file.name == at.file:
            data[at.start] ^= 1
        (hub.folder / file.name).write_bytes(data)

    assert code_of(lambda: deliver(share, tmp_path / "in")) == "download-corrupt"

    hub.folder = sharded
    assert deliver(share, tmp_path / "in")["layer-2"] == sent_by_control_node(sharded, SOME)["layer-2"]


def test_a_whole_model_is_read_once(hub, sharded, tmp_path):
    share = share_of()
    hub.sent = 0
    deliver(share, tmp_path / "in")
    assert hub.sent == weight_bytes(sharded)


@pytest.mark.parametrize("damaged", [False, True])
def test_a_later_run_resumes_what_is_intact(hub, sharded, tmp_path, monkeypatch, damaged):
    share, folder = share_of(["layer-2"]), tmp_path / "in"

    def broken(url, start, stop, **options):
        yield from download.read_range(url, start, start + 1000, **options)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(host_side, "read_range", broken)
        deliver(share, folder)
    partial = folder / share.key("layer-2")
    partial.write_bytes(
        partial.read_bytes()[:-1] + b"x" * 9 if damaged else partial.read_bytes() + b"unnoted"
    )
    hub.sent = 0

    assert deliver(share, folder) == sent_by_control_node(sharded, ["layer-2"])
    whole = sum(at.stop - at.start for at in share.source.model.units["layer-2"].values())
    assert hub.sent == whole - 1000 * (not damaged)


@pytest.mark.parametrize("fault", [{"cut_after": 30_000}, {"ignores_ranges": True}])
def test_dropped_connections_and_a_mirror_without_ranges_change_nothing(hub, sharded, tmp_path, waits, fault):
    share = share_of(SOME)
    vars(hub).update(fault)
    assert deliver(share, tmp_path / "in") == sent_by_control_node(sharded, SOME)


def test_another_range_than_was_asked_for_is_not_taken(hub, tmp_path, waits):
    share = share_of(SOME)
    hub.shift = 1
    with pytest.raises(Refusal, match="for another range"):
        deliver(share, tmp_path / "in")


def test_a_rate_limit_is_waited_out_as_asked_but_not_without_end(hub, sharded, tmp_path, waits):
    share = share_of(SOME)
    for seconds, expected in ((300, [300] * download.WAITS), (3000, [])):
        hub.limits, hub.reopens, waits[:] = {("GET", ".safetensors"): seconds}, {}, []
        with pytest.raises(Refusal, match=f"asks to wait {seconds} s"):
            deliver(share, tmp_path / "in")
        assert waits == expected

    download.time.sleep = lambda seconds: hub.limits.clear()
    hub.limits, hub.reopens = {("GET", ".safetensors"): 300}, {}
    assert deliver(share, tmp_path / "in") == sent_by_control_node(sharded, SOME)


def test_the_first_look_at_a_download_waits_out_a_rate_limit_too(hub, waits):
    hub.limits = {("GET", "config.json"): 300}
    download.time.sleep = lambda seconds: (waits.append(seconds), hub.limits.clear())

    offer = download.peek(f"{hub.url}/lab/tiny/resolve/{hub.commit}/config.json", 1, headers={}, stall=20)

    assert (offer.start, waits) == (b"{", [300])


def test_the_token_goes_only_where_it_is_needed(hub, sharded, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    share = share_of(SOME)
    assert share.authorization() is None

    hub.token = "hf_secret"
    with FakeHub(sharded) as storage:
        hub.redirect_to = storage.url
        assert deliver(share, tmp_path / "in") == sent_by_control_node(sharded, SOME)
        storage.shutdown()
    assert hub.credentials[-1] == "Bearer hf_secret" and set(storage.credentials) == {None}
    assert "hf_secret" not in str([share.order(batch) for batch in share.batches()])


def test_an_adapter_in_a_folder_is_sent_and_its_base_downloaded(hub, sharded, tmp_path):
    make_adapter(sharded, tmp_path / "adapter")
    edit(tmp_path / "adapter", base_model_name_or_path="lab/tiny")
    share = share_of(SOME, "hub-whole-files", tmp_path / "adapter")
    assert is_direct(share.source, share.supply) and not is_direct(open_source(sharded), share.supply)
    share.source.check_description(SOME)

    found = deliver(share, tmp_path / "in")

    download_all(share.source)
    assert found == sent_by_control_node(tmp_path / "adapter", SOME)


def test_a_host_that_does_not_reach_the_hub_is_told_what_to_do(hub, tmp_path, waits):
    def probed(url):
        findings = survey({"training": False, "hub": url, "home": str(tmp_path)})["findings"]
        return [one["severity"] for one in findings if one["code"] == "hub-unreachable"]

    share = share_of(SOME)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert (probed(hub.url), probed(url)) == ([], ["warning"])
        share._urls.update(dict.fromkeys(share._urls, url))
        with pytest.raises(Refusal, match="https_proxy") as caught:
            deliver(share, tmp_path / "in")
    assert caught.value.findings[0].code == "hub-unreachable"
