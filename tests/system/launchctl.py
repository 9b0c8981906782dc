"""A stand-in for macOS's launchctl, for the domain `system`. It keeps its state in the folder $LAUNCHD.

Like the real one, it boots a daemon out in the background, then refuses its label for a while, refuses a file
that root does not own alone, and gives a daemon nothing of its caller's environment.
"""

import json
import os
import plistlib
import pwd
import signal
import subprocess
import sys
from pathlib import Path

STATE = Path(os.environ["LAUNCHD"])


def fail(status, text):
    print(text, file=sys.stderr)
    sys.exit(status)


def job(label):
    """The daemon that is loaded under this label. One that was booted out stays until it has ended."""
    file = STATE / f"{label}.job"
    found = json.loads(file.read_text()) if file.exists() else None
    if found and found.get("leaving"):
        try:
            ended = Path(f"/proc/{found['pid']}/stat").read_text().rpartition(") ")[2][0] == "Z"
        except OSError:
            ended = True
        if ended:
            file.rename(STATE / f"{label}.settling")
            return None
    return found


def bootstrap(file):
    daemon, status = plistlib.loads(file.read_bytes()), file.stat()
    label = daemon["Label"]
    refused = job(label) or (STATE / f"{label}.disabled").exists() or (STATE / f"{label}.settling").exists()
    (STATE / f"{label}.settling").unlink(missing_ok=True)
    if refused or status.st_uid or status.st_mode & 0o022:
        fail(5, "Bootstrap failed: 5: Input/output error")
    assert daemon["RunAtLoad"] and daemon["KeepAlive"]
    process = subprocess.Popen(
        daemon["ProgramArguments"],
        env={"PATH": "/usr/bin:/bin:/usr/sbin:/sbin", **daemon["EnvironmentVariables"]},
        user=pwd.getpwnam(daemon["UserName"]).pw_uid,
        cwd="/",
        start_new_session=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL),
    )
    (STATE / f"{label}.job").write_text(json.dumps({"pid": process.pid}))


def main(verb, target, *more):
    domain, _, label = target.partition("/")
    if domain != "system":
        fail(125, "Domain does not support specified action")
    if os.geteuid() and not verb.startswith("print"):
        fail(1, "Operation not permitted")
    if verb == "bootstrap":
        bootstrap(Path(*more))
    elif verb == "bootout":
        found = job(label) or fail(3, "Boot-out failed: 3: No such process")
        (STATE / f"{label}.job").write_text(json.dumps({**found, "leaving": True}))
        os.kill(found["pid"], signal.SIGTERM)
        fail(36, "Boot-out failed: 36: Operation now in progress")
    elif verb == "print":
        job(label) or fail(113, f'Could not find service "{label}" in domain for system')
    elif verb == "print-disabled":
        ours = [f'\t\t"{file.stem}" => disabled' for file in STATE.glob("*.disabled")]
        others = [f'\t\t"com.apple.other{number}" => enabled' for number in range(40)]
        print("\tdisabled services = {", *ours, *others, "\t}", sep="\n")
    elif verb == "disable":
        (STATE / f"{label}.disabled").touch()
    elif verb == "enable":
        (STATE / f"{label}.disabled").unlink(missing_ok=True)
    else:
        fail(1, f"Unrecognized subcommand: {verb}")


if __name__ == "__main__":
    main(*sys.argv[1:])
