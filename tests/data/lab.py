"""The far end of these tests, and a way to call our functions on a test host."""

import json
import shlex

from tests.deploy.project import REPO

BINDS = {"/opt/lib/flodl_modules": REPO / "flodl_modules"}
DATA = "/srv/my data, 100% 'é'"
TREE = '/srv/it\'s a "tree" $HOME!'
SOURCE = f"sshfs://store@h4{DATA}"
FOREIGN_LINES = b"# caf\xe9\r\nssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIA someone else, with no newline"

_PROGRAM = """\
import json, sys
sys.path.insert(0, "/opt/lib")
from pathlib import Path
from flodl_modules.module_utils.base.account import service_account
from flodl_modules.module_utils.data.keeper import ensure_kept, remove_kept
from flodl_modules.module_utils.data.mount import ensure_data
from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.base.layout import Layout
from flodl_modules.module_utils.base.remote import ssh_options
from flodl_modules.module_utils.base.site import Site
from flodl_modules.module_utils.teardown.task import tear_down

def site(user=None, cluster="default", host="host"):
    account = service_account(user)
    return Site(cluster, host, account, Layout.of(account, None, cluster, host))

try:
    print(json.dumps({{"result": {expression}}}), flush=True)
except Refusal as refusal:
    codes = [finding.code for finding in refusal.findings]
    print(json.dumps({{"codes": codes, "exit": refusal.exit_code, "text": str(refusal)}}), flush=True)
"""


def command(expression, then=""):
    return shlex.join(["python3", "-c", _PROGRAM.format(expression=expression) + then])


def call(host, expression, user="op"):
    """The expression's value under `result`, or its refusal's `codes`, `exit` and `text`."""
    return json.loads(host.run(command(expression), user=user).stdout)


def prepare_far_end(far):
    data, tree = shlex.quote(DATA), shlex.quote(TREE)
    far.run(
        f"""set -e
        useradd -m -p '*' -s /bin/sh store
        mkdir -p {data} {tree} /srv/other /srv/closed /home/store/.ssh
        echo sample >{data}/file; echo other >/srv/other/file; echo code >{tree}/main.c
        printf {shlex.quote(repr(FOREIGN_LINES)[2:-1])} >/home/store/.ssh/authorized_keys
        cd {tree}; git init -q; git add .; git -c user.name=t -c user.email=t@t commit -qm one; git tag v1
        git clone -q --bare . /srv/other.git
        chown -R store /srv/* /home/store; chown root /srv/closed; chmod 700 /srv/closed"""
    )


def sshfs_pids(host, point):
    return host.run(f"ps -C sshfs -o pid=,args= | grep -F -- ' {point} ' | awk '{{print $1}}'").stdout.split()


def reads(host, point, user="op"):
    return host.run(f"timeout 5 cat {shlex.quote(point)}/file", user=user, check=False).stdout == "sample\n"
