"""Tries a grammar in a process of its own, before the controller compiles it.

A short schema can take llguidance hours or all memory, or overflow its stack, and a thread cannot be ended.
"""

from __future__ import annotations

import contextlib
import json
import resource
import signal
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLParserLimits

from ...process import python_command

MAX_SECONDS = 2.0  # of CPU time
MAX_BYTES = 512 << 20
LIMITS = LLParserLimits(
    max_items_in_row=10_000,  # a choice among thousands of tools or properties
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=1_000_000,
    verbose_errors=False,
)


class Trial(threading.local):
    """Each thread that uses it has one process, which lasts until a grammar ends it or its input closes."""

    _process: subprocess.Popen[bytes] | None = None

    def run(self, lark: str) -> str:
        """Why the grammar does not compile, or nothing if it does."""
        if not self._process or self._process.poll() is not None:
            pipe, command = subprocess.PIPE, python_command(__name__)
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
            self._ask('start: "a"')  # so that a process which cannot start is not blamed on the grammar
        try:
            return self._ask(lark)
        except ChildProcessError:
            return f"compiling it takes over {MAX_SECONDS:g} s, or too much memory"

    def _ask(self, lark: str) -> str:
        process = self._process
        assert process and process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError, ValueError):
            process.stdin.write(json.dumps(lark).encode() + b"\n")
            process.stdin.flush()
            return str(json.loads(process.stdout.readline()))
        process.kill()
        process.communicate()
        raise ChildProcessError("the process that tries grammars has ended")


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)  # its signal ends the process
        failed, messages = LLMatcher.validate_grammar_with_warnings(json.loads(line), limits=LIMITS)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(messages[0][:10_000] if failed else ""), flush=True)


if __name__ == "__main__":
    _serve()
