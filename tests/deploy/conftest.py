import subprocess

import pytest

from flodl_modules.module_utils.base.files import locked, staged
from tests.bed.process import OWN_ENV, PATIENCE
from tests.runtime.tiny import make_tiny_model

from .project import SMOL, Project, node


@pytest.fixture(scope="session")
def cache(tmp_path_factory, run_folder):
    """Filled by `fetch`. The test hosts and their control side have no internet, so it must be whole."""
    shared, filled = run_folder / "cache", run_folder / "cache.filled"
    with locked(run_folder / "cache.lock", 2 * PATIENCE):
        if not filled.exists():
            shared.mkdir(exist_ok=True)
            project = Project(tmp_path_factory.mktemp("fetch"), shared)
            stage = {"addr": "stage.invalid:9100", "ssh": "stage.invalid", "ckpt_dir": "models"}
            controller = {"host": "controller.invalid", "ssh": "controller.invalid"}
            project.write(SMOL, [stage], controller=controller)
            project.cli("fetch")
            filled.touch()
    return shared


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("tiny"), max_shard_size="300KB")


@pytest.fixture(scope="session")
def give_environment(make_bed, cache, tiny, run_folder, tmp_path_factory):
    """`give_environment(*hosts)` copies to them the environment of a CPU stage, which one deploy has built.

    Building it is most of the cost of a first `up`. This is for tests of what comes after that.
    """
    archive = run_folder / "environment" / "envs.tar"

    def tar(host, user, cluster, name, options, **streams):
        folder = f"~/.flodl/clusters/{cluster}/hosts/{name or host.name}/envs"
        script = f"mkdir -p {folder} && tar -C {folder} -b 2048 {options}"
        subprocess.run(host.command(script, user=user), env=OWN_ENV, timeout=PATIENCE, check=True, **streams)

    with locked(run_folder / "environment.lock", 2 * PATIENCE):
        if not archive.exists():
            with make_bed(1) as bed, staged(archive.parent) as partial:
                project = Project(tmp_path_factory.mktemp("environment"), cache, bed)
                project.write(tiny, [node("h1")])
                assert project.json("up")["serving"]
                project.cli("down")  # so that no more bytecode appears while tar reads
                with (partial / archive.name).open("wb") as stream:
                    tar(bed["h1"], "root", "default", None, "-c .", stdout=stream)

    def give(*hosts, user="root", cluster="default", name=None):
        """`name` is the host's in the cluster file, if that is another."""
        for host in hosts:
            with archive.open("rb") as stream:
                tar(host, user, cluster, name, "-x", stdin=stream)

    return give
