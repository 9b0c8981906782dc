import hashlib
import json
import logging
import shutil
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flodl_deploy.config import Cluster, Pipeline, Supply
from flodl_deploy.supply.models.model import read_tensors
from flodl_deploy.supply.models.source import Source
from flodl_deploy.supply.models.stream import Stream
from flodl_modules.module_utils.base.findings import Refusal

from .hub import FakeHub

pytestmark = pytest.mark.slow


def open_source(
    model="lab/tiny", *, revision=None, cache_gb=None, stall=20, commit=None, scratch=None, say=print
):
    pipeline = Pipeline(str(model), (), revision=revision)
    cluster = Cluster(
        Path("/fdl.cluster.yml"), pipeline=pipeline, supply=Supply(cache_gb=cache_gb), stall_timeout=stall
    )
    return Source.open(cluster, say, commit, scratch=scratch)


def code_of(work):
    with pytest.raises(Refusal) as caught:
        work()
    return caught.value.findings[0].code


def download_all(source):
    source.download(list(source.model.units), lambda text: None)


def weight_bytes(folder):
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def test_units_hold_exactly_the_checkpoints_tensors(hub, sharded):
    import safetensors.torch

    expected = {}
    for file in sharded.glob("*.safetensors"):
        expected |= safetensors.torch.load_file(file)
    source, found = open_source(sharded), {}
    for unit in source.model.units:
        with source.unit(unit, 0) as upload:
            assert upload.size == source.model.unit_size(unit)
            found |= safetensors.torch.load(upload.read(0, upload.size))

    assert found.keys() == expected.keys()
    assert all(found[name].equal(tensor) for name, tensor in expected.items())


def test_check_mode_reads_the_cache_and_never_fills_it(hub, sharded, tmp_path, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("run")
    foreseen = [open_source(model, scratch=scratch).model.signature for model in ("lab/tiny", sharded)]
    assert list(tmp_path.iterdir()) == []
    assert [open_source(model).model.signature for model in ("lab/tiny", sharded)] == foreseen
    shutil.rmtree(scratch)
    open_source(scratch=scratch), open_source(sharded, scratch=scratch)
    assert not scratch.exists()


def test_planning_reads_only_headers_and_the_weights_come_once(hub, sharded):
    source = open_source()
    assert hub.sent < weight_bytes(sharded) / 50
    hub.sent = 0

    download_all(source)
    download_all(open_source())

    assert hub.sent == weight_bytes(sharded)
    assert source.model.signature == open_source(sharded).model.signature


def test_f28_a_stage_costs_only_the_files_that_hold_its_layers(hub, sharded):
    source = open_source()
    source.download(["layer-3"], lambda text: None)
    assert 0 < weight_bytes(source.model.folder) < weight_bytes(sharded) * 0.6


def test_a_branch_stays_at_its_first_commit_and_opens_offline(hub):
    assert open_source().model.commit == "a" * 40
    hub.commit, hub.credentials = "b" * 40, []

    assert open_source().model.commit == "a" * 40
    assert hub.credentials == []
    assert open_source(revision="b" * 40).model.commit == "b" * 40
    assert open_source().model.commit == "a" * 40


def test_the_controller_is_sent_all_that_decides_the_ids_also_from_an_older_cache(hub, sharded, tmp_path):
    from transformers import AutoTokenizer

    def ids(folder):
        return AutoTokenizer.from_pretrained(folder).apply_chat_template([{"role": "user", "content": "a"}])

    hub.folder = whole = shutil.copytree(sharded, tmp_path / "whole")
    older = open_source().model.folder / "flodl-model.json"
    older.write_text(json.dumps({k: v for k, v in json.loads(older.read_text()).items() if "whole" not in k}))
    (whole / "added_tokens.json").write_text('{"<new>": 259}')
    (whole / "additional_chat_templates").mkdir()
    (whole / "additional_chat_templates/default.jinja").write_text("<new>{{ messages[0].content }}")

    for number, model in enumerate(["lab/tiny", whole]):
        sent = tmp_path / f"sent-{number}"
        for name, file in open_source(model).model.controller_files().items():
            (sent / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, sent / name)
        assert ids(sent)["input_ids"] == ids(whole)["input_ids"] == [259, 67]


def test_a_gated_model_needs_the_token_which_follows_no_redirect(hub, sharded, monkeypatch):
    hub.token = "hf_secret"
    assert code_of(open_source) == "model-gated"

    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    with FakeHub(sharded) as storage:
        hub.redirect_to = storage.url
        source = open_source()
        storage.shutdown()
    assert set(storage.credentials) == {None}

    monkeypatch.delenv("HF_TOKEN")
    assert code_of(lambda: source.slots_for(["embed"])) == "model-gated"


@pytest.mark.parametrize("named", [{"model": "lab/other"}, {"revision": "v9"}, {"model": "not a name"}])
def test_an_unknown_model_is_refused(hub, named):
    assert code_of(lambda: open_source(**named)) == "unknown-model"


def test_a_download_goes_on_across_dropped_connections(hub, sharded):
    source = open_source()
    hub.sent, hub.cut_after = 0, 200_000
    download_all(source)
    assert hub.sent == weight_bytes(source.model.folder) == weight_bytes(sharded)


@pytest.mark.parametrize(
    ("asked", "seconds"), [(("GET", "/api/"), 2), (("HEAD", "/resolve/"), 2), (("GET", ".safetensors"), 4)]
)
def test_a_rate_limit_is_waited_out_as_retry_after_asks(hub, sharded, asked, seconds):
    hub.limits, said = {asked: seconds}, []
    source = open_source(stall=2, say=said.append)
    download_all(source)

    assert len(hub.limited) == 1
    assert any("429" in line for line in said)
    assert weight_bytes(source.model.folder) == weight_bytes(sharded)


def test_a_wait_past_the_stall_limit_is_announced_however_quiet_the_library_is_set(hub):
    from huggingface_hub.utils import http_backoff

    logging.getLogger(http_backoff.__module__).setLevel(logging.ERROR)
    hub.limits, said = {("GET", "/api/"): 2}, []
    open_source(stall=2, say=said.append)
    assert any("Waiting 3.0s" in line and "stall_timeout" in line for line in said)


@pytest.mark.parametrize("asked", [("GET", "/api/"), ("HEAD", "/resolve/"), ("GET", ".safetensors")])
def test_a_rate_limit_of_an_hour_is_refused_at_once(hub, asked):
    hub.limits = {asked: 3600}
    with pytest.raises(Refusal, match="asks to wait 3601 s") as caught:
        open_source()
    assert (caught.value.exit_code, len(hub.limited)) == (1, 1)


def test_a_download_resumes_in_the_next_run_also_from_a_mirror_that_ignores_ranges(hub, sharded):
    source, file = open_source(), min(sharded.glob("*.safetensors"))
    for hub.ignores_ranges in (False, True):
        for old in source.model.folder.glob("*.safetensors"):
            old.unlink()
        (source.model.folder / f"{file.name}.part").write_bytes(file.read_bytes()[:70_000])
        hub.sent = 0
        download_all(source)
        assert (source.model.folder / file.name).read_bytes() == file.read_bytes()
        assert hub.ignores_ranges or hub.sent == weight_bytes(sharded) - 70_000


def test_a_slow_download_outlasts_the_stall_limit_and_a_silent_one_does_not(hub):
    source = open_source(stall=0.8)
    hub.delay = 0.1
    download_all(source)

    next(source.model.folder.glob("*.safetensors")).unlink()
    hub.delay = 5
    assert code_of(lambda: download_all(source)) == "download-failed"


def test_a_corrupt_download_is_not_kept(hub):
    source = open_source()
    hub.corrupt = True
    assert code_of(lambda: download_all(source)) == "download-corrupt"
    assert list(source.model.folder.glob("*.safetensors?*")) == [
        source.model.folder / "model.safetensors.index.json"
    ]
    assert weight_bytes(source.model.folder) == 0


def test_a_small_cache_streams_the_same_units_and_keeps_its_bound(hub, sharded):
    whole, source = open_source(sharded), open_source(cache_gb=0.0004)
    slots, peaks, same = source.slots_for(list(source.model.units)), [], []

    def pass_on(unit):
        with source.unit(unit, slots) as streamed, whole.unit(unit, 0) as cut:
            peaks.append(sum(file.stat().st_size for file in source.model.folder.glob("stream/*.unit")))
            same.append(streamed.read(0, streamed.size) == cut.read(0, cut.size))
            done.wait(0.05)

    done = threading.Event()
    workers = [threading.Thread(target=pass_on, args=(unit,)) for unit in source.model.units]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()

    assert same == [True] * len(workers)
    assert max(peaks) <= 400_000
    assert weight_bytes(source.model.folder) == 0


def test_a_unit_that_several_nodes_take_is_streamed_once_and_then_dropped(hub):
    source = open_source(cache_gb=0.0004)
    deliveries = ["embed", "layer-0", "layer-1", "embed", "embed"]
    source.learn_hashes(deliveries, lambda text: None)
    stream, hashes, hub.sent = Stream.of(source.model, 2, deliveries), [], 0

    for unit in deliveries[:-1]:
        with source.unit(unit, 2, deliveries) as upload:
            assert len(list(stream.folder.glob("*.unit"))) <= 2
            hashes.append(hashlib.sha256(upload.read(0, upload.size)).hexdigest())
    stream.pass_over("embed")

    assert hashes == [source.known_hash(unit) for unit in deliveries[:-1]]
    assert hub.sent == sum(
        at.stop - at.start for u in set(deliveries) for at in source.model.units[u].values()
    )
    assert {file.suffix for file in stream.folder.iterdir()} == {".lock"}
    with source.unit("embed", 2, deliveries):
        pass
    stream.clear()
    assert {file.suffix for file in stream.folder.iterdir()} == {".lock"}


def test_a_cache_too_small_for_one_unit_is_refused(hub):
    assert code_of(lambda: open_source(cache_gb=0.00001).slots_for(["layer-0"])) == "disk-full"


def edit_config(folder, **values):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | values))


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda folder: edit_config(folder, model_type="bert"), "bert"),
        (lambda folder: edit_config(folder, quantization_config={"bits": 4}), "quantization_config"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json"),
        (lambda folder: min(folder.glob("*.safetensors")).unlink(), "model-00001"),
        (
            lambda folder: min(folder.glob("*.safetensors")).write_text("version https://git-lfs"),
            "git lfs pull",
        ),
    ],
)
def test_a_model_that_we_cannot_run_is_refused_by_name(hub, sharded, tmp_path, damage, named):
    folder = shutil.copytree(sharded, tmp_path / "model")
    damage(folder)
    with pytest.raises(Refusal, match=named):
        open_source(folder)


@given(st.data())
def test_a_damaged_header_is_refused_or_stays_inside_the_file(sharded, data):
    content = bytearray(min(sharded.glob("*.safetensors")).read_bytes())
    content[data.draw(st.integers(0, 600))] = data.draw(st.integers(0, 255))
    del content[data.draw(st.sampled_from([0, 5, 300, 100_000, len(content)])) :]
    try:
        tensors = read_tensors("file", len(content), lambda start, stop: bytes(content[start:stop]))
    except Refusal as refusal:
        assert refusal.findings[0].code == "damaged-checkpoint"
    else:
        assert all(8 < tensor.start <= tensor.stop <= len(content) for tensor in tensors.values())
