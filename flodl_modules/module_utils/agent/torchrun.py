"""torchrun, with its store on one address. The script's own Python runs this file, and nothing else of ours.

The first host's store would listen on every interface. A store that is made before it, from a bound
socket, is shared with it by their port.
"""

from __future__ import annotations

import contextlib
import datetime
import importlib
import socket
import sys
import time

LEFT, LEAVE_WAIT = "flodl/left", 5.0


def main(arguments: list[str]) -> int:
    options = dict(word[2:].split("=", 1) for word in arguments[: arguments.index("--")] if "=" in word)
    address, port, listener = options["master-addr"], int(options["master-port"]), None
    if options["node-rank"] == "0":  # before torch's slow import, so that the others find the port open
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family, backlog=1024)
    distributed, run, elastic = (
        importlib.import_module(f"torch.distributed{name}")
        for name in ("", ".run", ".elastic.multiprocessing")
    )
    store = listener and distributed.TCPStore(
        address,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    try:
        run.run(run.parse_args(arguments))
        # The store must outlast the others' exit barrier, or they log a traceback after a clean run.
        if store:
            deadline = time.monotonic() + LEAVE_WAIT
            while store.add(LEFT, 0) < int(options["nnodes"]) - 1 and time.monotonic() < deadline:
                time.sleep(0.02)
        else:
            with contextlib.suppress(RuntimeError):
                distributed.TCPStore(address, port, timeout=datetime.timedelta(seconds=1)).add(LEFT, 1)
    except elastic.errors.ChildFailedError as error:  # its own report would bury the script's traceback
        rank, failure = error.get_first_failure()
        killed = f"was killed by {failure.signal_name()}"
        print(f"Rank {rank} {killed if failure.exitcode < 0 else f'exited with status {failure.exitcode}'}.")
        return 1
    except elastic.api.SignalException as stop:
        return 128 + int(stop.sigval)
    finally:
        del store
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
