"""Kills a build at a random point, and sees what is left."""

import contextlib
import os
import signal
import time

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.source import last_build

from .support import c_program, output_of, until

# Each target is written in place and in two steps, so a kill leaves half a file that make takes for new.
MAKEFILE = """\
define slowly
\thead -c 600 $@.whole >$@ && sleep 0.05 && tail -c +601 $@.whole >>$@
endef
train: main.o
\tcc main.o -o $@.whole
\t$(slowly) && chmod +x $@
main.o: main.c
\tcc -c main.c -o $@.whole
\t$(slowly)
"""
VICTIMS = ("everything", "the job", "one command")


def publish(shop, word, git):
    files = {"main.c": c_program(word), "Makefile": MAKEFILE}
    shop.url = f"file://{shop.origin}"
    shop.tag(word, files) if git else shop.write(files)


def kill_round(shop, rng, number, *, git):
    """Kills part of a new version's build. Returns which, and whether the kill came in time."""
    publish(shop, f"a{number}", git)
    started = time.monotonic()
    shop.ensure(bin="train")
    span, victim, ticket = time.monotonic() - started, VICTIMS[number % len(VICTIMS)], f"round{number}"
    publish(shop, f"b{number}", git)

    shop.ensure(bin="train", wait=0, ticket=ticket)
    time.sleep(rng.uniform(0, 0.8 * span))
    job, commands = [*filter(None, [shop.job()])], shop.commands()
    chosen = {
        "everything": job + commands,
        "the job": job,
        "one command": rng.sample(commands, bool(commands)),
    }
    for pid in chosen[victim]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    until(lambda: not shop.job())

    left = output_of(last_build(shop.folder))
    assert left in (f"a{number}", f"b{number}")
    if number % 2:  # someone was following it
        with contextlib.suppress(Refusal):
            shop.ensure(bin="train", ticket=ticket)
    assert output_of(shop.ensure(bin="train").build) == f"b{number}"
    assert not shop.ensure(bin="train").changed and not shop.commands()
    return victim, left == f"a{number}"
