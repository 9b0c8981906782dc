"""The cluster file's keys, and the control node's cache."""

import threading

import pytest
import yaml

from flodl_deploy.config import load_cluster
from flodl_deploy.supply.libtorch import LibtorchCache, fetch_libtorch, origin_of
from flodl_modules.module_utils.base.files import sha256_file
from flodl_modules.module_utils.libtorch.origin import Origin
from flodl_modules.module_utils.system.variants import variant_named

from .archive import small_archive
from .support import refused, wheel

X86, ARM = "linux-x86_64", "linux-aarch64"


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("FLODL_HOME", str(tmp_path / "control"))

    def cluster(variant="cpu", **deploy):
        file = tmp_path / "fdl.cluster.yml"
        file.write_text(yaml.safe_dump({"join": {"bin": "/bin/true", "libtorch": variant}, "deploy": deploy}))
        return load_cluster(file)

    return cluster


def test_the_keys_reach_the_agent_as_json(cluster, tmp_path):
    hashes = {"12.8": " " + "A" * 64, "cpu": ["1" * 64, "b" * 64]}
    origin = origin_of(cluster(libtorch_wheel="w/torch-2.11.0+cpu-x.whl", libtorch_sha256=hashes))
    origin = Origin.from_json(origin.to_json())
    assert (origin.wheel, origin.version) == (str(tmp_path / "w/torch-2.11.0+cpu-x.whl"), "2.11.0")
    assert origin.allowed(variant_named("cu128")) == ["a" * 64]
    assert origin.allowed(variant_named("cpu")) == hashes["cpu"]


@pytest.mark.parametrize(
    "deploy",
    [
        {"libtorch_wheel": "latest"},
        {"libtorch_wheel": "2.10.0", "libtorch_mirror": "m"},
        {"libtorch_mirror": "ftp://mirror/x"},
        {"libtorch_mirror": "https://mirror/a b"},
        {"libtorch_mirror": "https://mirror:port/"},
        {"libtorch_sha256": {"cu182": "a" * 64}},
        {"libtorch_sha256": {"cpu": "abc"}},
    ],
)
def test_a_wrong_key_is_refused_with_its_line(cluster, deploy):
    assert "fdl.cluster.yml:" in str(refused("bad-value", cluster, **deploy))


def test_fetch_gets_each_variant_once_and_then_works_offline(cluster, mirror):
    files = [small_archive(mirror.folder, variant) for variant in ("cu128", "cpu")]
    hosts = {"a": {}, "b": {}, "c": {"join": {"libtorch": "cpu"}}}
    wanting = cluster("auto", libtorch_mirror=mirror.url, hosts=hosts)
    archives = fetch_libtorch(wanting, [X86], print)
    assert [archive.sha256 for archive in archives] == [sha256_file(file) for file in files]
    assert len(mirror.requests) == 4
    assert fetch_libtorch(wanting, [X86], print) == archives and len(mirror.requests) == 4
    archives[0].path.write_bytes(b"rot")
    assert fetch_libtorch(wanting, [X86], print) == archives and len(mirror.requests) == 6


def test_a_damaged_first_download_does_not_become_the_record(cluster, mirror):
    file, wanting = small_archive(mirror.folder), cluster(libtorch_mirror=mirror.url)
    whole = file.read_bytes()
    file.write_bytes(whole[:25_000] + bytes(10) + whole[25_010:])
    refused("libtorch-damaged-archive", fetch_libtorch, wanting, [X86], print)
    file.write_bytes(whole)
    assert fetch_libtorch(wanting, [X86], print)[0].sha256 == sha256_file(file)


def test_hosts_that_wait_for_a_failing_download_do_not_repeat_it(tmp_path, mirror):
    mirror.answer = (503, "text/plain", b"later")
    cache, seen = LibtorchCache(tmp_path / "cache", Origin(mirror.url), None, 30, print), []

    def ask():
        seen.append(refused("download-failed", cache.archives, variant_named("cpu"), X86))

    threads = [threading.Thread(target=ask) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(seen) == 4 and len(mirror.requests) == 2


def test_aarch64_gets_the_wheel_and_nvidias_libraries_alone(cluster, tmp_path):
    requires = [
        "sympy",
        'nvidia-cublas-cu12==12.8; platform_machine == "aarch64"',
        'nvidia-x; os_name == "nt"',
    ]
    torch = wheel(tmp_path / "w", "torch", "2.10.0+cu128", "aarch64", requires=requires)
    cublas = wheel(tmp_path / "w", "nvidia_cublas_cu12", "12.8", "aarch64")
    archives = fetch_libtorch(cluster("cu128", wheels="w"), [ARM], print)
    assert [archive.name for archive in archives] == [torch.name, cublas.name]
