"""Which files of a folder on the control node are sent, and what a host makes of them."""

import io
import random
import shutil
import subprocess
import zipfile

import pytest

from flodl_deploy.cli.destination import Destination
from flodl_deploy.config import load_cluster
from flodl_deploy.refusals import refusals_of
from flodl_deploy.supply import source_folder
from flodl_deploy.supply.source_folder import choose_files, folder_of, select, write_archive
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.owned import listing_of
from flodl_modules.module_utils.script.archive import contents_of, sent_listing, unpack
from flodl_modules.module_utils.source.order import Folder

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\n" + "A" * 70


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def git(folder, *arguments):
    subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize("repository", [None, ".", ".."])
def test_ignored_files_environments_secrets_and_outward_links_stay_behind(tmp_path, repository):
    root = tmp_path / "project/src"
    sent = {"train.py": "", "lab/é x.py": "", ".gitignore": "*.pt\nout/", ".env.example": "", "lib/a.py": ""}
    sent |= {"lib/.gitignore": "b.py", "keys.py": "HEAD = '-----BEGIN PRIVATE KEY-----'", "env/gym.py": ""}
    secrets = {".env": "", "lab/.env.local": "", "deploy": KEY, ".aws/credentials": ""}
    ignored = ["best.pt", "out/log", "lib/b.py", "v/pyvenv.cfg", "v/x.py", "c/conda-meta/x", "__pycache__/x"]
    write(root, sent | secrets | dict.fromkeys([*ignored, "got/.flodl-pull/x", "got/h1/model", "token"], ""))
    git(root / "lib", "init")
    for link, target in {"near": "train.py", "whole": root / "lab", "up": "..", "far": tmp_path}.items():
        (root / link).symlink_to(target)
    if repository:
        git(root / repository, "init")
        write(root, {"gone.py": ""})
        git(root, "add", "gone.py", "train.py", ".env")
        (root / "gone.py").unlink()

    folder = select(root, [root / "token"])

    assert (sorted(folder.sizes), folder.secrets) == (sorted(sent), sorted(secrets))
    assert (folder.links, folder.outward) == ({"near": "train.py", "whole": "lab"}, ["far", "up"])


@pytest.mark.parametrize("into", [".", "lab", "lab/new"])
def test_what_pull_has_brought_stays_behind_and_the_source_beside_it_is_sent(tmp_path, into):
    sent = {"train.py": "", "lab/settings.py": "", "h1/notes.py": ""}
    write(tmp_path, sent)
    for run in (1, 2):  # the first run's files are kept under other names
        destination = Destination(tmp_path / into, f"id{run}", run)
        with destination.opened():
            for name in ("h1/run/out/loss.json", "h2/checkpoints/model.pt"):
                destination.open(name, [0, run], 0).close()
                destination.finish(name, [0, run], 0o644)

    assert sorted(select(tmp_path).sizes) == sorted(sent)


def test_the_rules_of_the_repository_around_it_count_unless_they_ignore_all_of_it(tmp_path):
    write(tmp_path, {".gitignore": "*.log\nscratch", "src/a.py": "", "src/a.log": "", "scratch/a.py": ""})
    git(tmp_path, "init")
    assert [list(select(tmp_path / name).sizes) for name in ("src", "scratch")] == [["a.py"]] * 2


def test_a_tracked_folder_that_has_become_a_link_is_not_followed(tmp_path):
    write(tmp_path, {"src/data/a": "", "private/a": "secret"})
    git(tmp_path / "src", "init")
    git(tmp_path / "src", "add", ".")
    shutil.rmtree(tmp_path / "src/data")
    (tmp_path / "src/data").symlink_to(tmp_path / "private")
    assert select(tmp_path / "src").sizes == {}


def test_a_folder_past_a_limit_is_refused_with_what_fills_it(tmp_path, monkeypatch):
    write(tmp_path, dict.fromkeys(["a.py", "set/1", "set/2", "set/3"], ""))
    with (tmp_path / "model.bin").open("wb") as stream:
        stream.truncate(source_folder.MOST_BYTES + 10**8)
    with pytest.raises(Refusal, match=r"limit is 500.0 MB. The largest: model.bin \(600.0 MB\)"):
        select(tmp_path)
    (tmp_path / "model.bin").unlink()
    monkeypatch.setattr(source_folder, "MOST_FILES", 3)
    with pytest.raises(Refusal, match=r"over 3 files.* set/ \(3\)"):
        select(tmp_path)


@pytest.mark.parametrize(
    ("source", "codes"),
    [
        ("{from: ., bin: lab.train}", []),
        ("{from: ./lab, bin: train.py}", []),
        ("{from: ./absent, bin: train.py}", ["bad-source"]),
        ("{from: ., bin: lab.absent}", ["artifact-missing"]),
        ("{from: ., bin: ignored.py}", ["artifact-missing"]),
    ],
)
def test_the_folder_starts_at_the_file_that_names_it_and_is_validated(tmp_path, source, codes):
    base = (
        f"join: {{source: {source}}}\ndeploy: {{workload: torch, token_file: token, hosts: {{localhost: }}}}"
    )
    write(
        tmp_path, {"base.yml": base, "site/fdl.cluster.yml": "inherit-from: ../base.yml", "token": "a" * 32}
    )
    write(tmp_path, {"lab/train.py": "", "ignored.py": "", ".gitignore": "ignored.py"})
    cluster = load_cluster(tmp_path / "site/fdl.cluster.yml")

    assert [finding.code for finding in refusals_of(cluster)] == codes
    if not codes and folder_of(cluster, cluster.hosts[0]) == tmp_path:
        assert list(choose_files(cluster, cluster.hosts[0]).sizes) == [".gitignore", "lab/train.py"]


@pytest.mark.parametrize("seed", range(4))
def test_a_host_follows_any_edits_and_gets_no_content_twice(tmp_path, seed):
    chance, root, host = random.Random(seed), tmp_path / "src", Folder(tmp_path / "host/script")
    for _ in range(8):
        shutil.rmtree(root, ignore_errors=True)
        root.mkdir()
        for top in "abc":
            path = root / top / chance.choice(["", "x", "x/y"])
            path.parent.mkdir(parents=True, exist_ok=True)
            if chance.random() < 0.25:
                path.symlink_to("z")
            else:
                path.write_text(chance.choice(["", "1", "2", "3"]))
                path.chmod(chance.choice([0o644, 0o755]))
        stream, held = io.BytesIO(), set(contents_of(sent_listing(host)).values())
        listing = write_archive(stream, select(root), held)
        with zipfile.ZipFile(stream) as archive:
            assert held.isdisjoint(archive.namelist())
            unpack(archive, host)
        assert sent_listing(host) == listing == listing_of(root)
    assert not host.saved.exists()
