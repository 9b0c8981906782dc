"""SmolLM2 as a GGUF file of llama.cpp's making, served by us and by llama.cpp: perplexity, and decoding.

    .venv/bin/python -m benchmarks.llama_gguf [KIND ...]

The set-up is that of benchmarks.llama_rpc, and both read the same file. Exits 1 when a target is missed.
"""

import argparse
import contextlib
import functools
import sys
import tempfile
from pathlib import Path

from flodl_deploy.supply.models.gguf.local import open_file
from flodl_deploy.supply.models.source import Source
from flodl_modules.module_utils.model.precision import STORED
from flodl_runtime.stage.engine import load_stage
from tests.runtime.ggufs import delivered
from tests.runtime.rig import Rig

from . import llama_peer
from .llama_peer import Context, Peer
from .llama_rpc import DELAY, MODEL, WINDOW, Contest, Row, best_settings, our_seconds, perplexity

KINDS = ["Q8_0", "Q4_K_M"]
PERPLEXITY, DECODE = 0.01, 1.0


class GgufContest(Contest):
    def deliver(self, file: Path) -> Path:
        """The files that a deploy would send."""
        cache = self.scratch / "cache"
        source = Source(open_file(file, cache, print), None, cache, None)
        self.arch, self.is_default = source.model.architecture, False
        return delivered(source, self.scratch / file.stem)

    def compare(self, peer: Peer, model: object, folder: Path, kind: str) -> None:
        stage = load_stage(self.arch, (0, self.arch.layers), sorted(folder.glob("*.safetensors")), STORED)
        cache = stage.new_cache(WINDOW)
        ours = perplexity(
            lambda tokens: stage.logits(stage.forward(stage.embed(tokens), cache, 0)), self.text
        )
        with contextlib.closing(Context(peer, model, 1, n_ubatch=128)) as context:
            theirs = perplexity(context.logits, self.text)
        print(f"perplexity, {kind}\n  {ours:7.3f}  ours, {stage.kernel}\n  {theirs:7.3f}  llama.cpp")
        self.judge(f"perplexity, {kind}, percent apart", 100 * abs(ours / theirs - 1), most=100 * PERPLEXITY)

    def decode(self, peer: Peer, model: object, folder: Path, kind: str) -> None:
        row = Row(f"decode, {kind}", STORED.name, DECODE)
        print(f"{row.title}, tokens a second: median (least to most)", flush=True)
        settings = best_settings(peer, model, row, row.prompts(self.text, 0))
        with (
            Rig(self.scratch / kind, folder, self.cuts, max_requests=1) as rig,
            contextlib.closing(Context(peer, model, 1, **settings)) as context,
        ):
            rig.start_controller(speculation=False)
            for index in range(len(self.cuts) - 1):
                rig.start_stage(index, precision=row.precision)
            rig.serving()
            ours = functools.partial(our_seconds, rig, 0)
            self._measure(row, self.text, {"ours": ours, f"llama.cpp RPC {settings}": context.seconds})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=KINDS, help=f"llama.cpp's (default: {' '.join(KINDS)})")
    parser.add_argument("--only", choices=["perplexity", "decode"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    llama_peer.build()
    with tempfile.TemporaryDirectory() as scratch:
        contest = GgufContest(MODEL, Path(scratch), options.rounds)
        with Peer(contest.folder, DELAY) as peer:
            for kind in dict.fromkeys(options.kinds):
                folder = contest.deliver(peer.gguf(kind))
                with peer.model(kind, contest.split) as model:
                    if options.only != "decode":
                        contest.compare(peer, model, folder, kind)
                    if options.only != "perplexity":
                        contest.decode(peer, model, folder, kind)
    sys.exit(f"Missed: {'; '.join(contest.missed)}" if contest.missed else 0)


if __name__ == "__main__":
    main()
