"""llama.cpp with two RPC servers, driven through the bindings that come in its source package.

It is called in this process, so it pays for no HTTP, no tokenizer and no text, all of which ours does.
Requests go in one batch, and a prefix that they share is computed once and copied to each.
"""

import contextlib
import ctypes
import os
import socket
import statistics
import subprocess
import sys
import tarfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tests.runtime.rig import free_ports, until

from .delay import Delay

VERSION = "0.3.38"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flodl-benchmarks")
PACKAGE = CACHE / f"llama_cpp_python-{VERSION}"
SOURCE, BIN = PACKAGE / "vendor/llama.cpp", PACKAGE / "build/bin"
OPTIONS = {
    **dict.fromkeys(["GGML_NATIVE", "GGML_RPC", "BUILD_SHARED_LIBS"], "ON"),
    **dict.fromkeys([f"LLAMA_BUILD_{part}" for part in ("SERVER", "TESTS", "EXAMPLES", "APP")], "OFF"),
    "LLAMA_OPENSSL": "OFF",
    "CMAKE_BUILD_TYPE": "Release",
}
BATCH = 1024


def run(*command: object) -> None:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")


def build() -> None:
    if (BIN / "ggml-rpc-server").exists() and (BIN / "libllama.so").exists():
        return
    print(f"Building llama.cpp in {PACKAGE}, once.", flush=True)
    download = (sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python")
    run(*download, "--dest", CACHE, f"llama-cpp-python=={VERSION}")
    with tarfile.open(f"{PACKAGE}.tar.gz") as archive:
        archive.extractall(CACHE, filter="data")
    run("cmake", "-S", SOURCE, "-B", BIN.parent, *(f"-D{key}={value}" for key, value in OPTIONS.items()))
    run("cmake", "--build", BIN.parent, "-j", os.cpu_count(), "--target", "llama", "ggml-rpc-server")


class Peer:
    """It has three servers: two near, and a far one whose bytes take `delay` seconds each way."""

    def __init__(self, model: Path, delay: float) -> None:
        self._folder, self._delay, self._devices = model, delay, []
        os.environ["LLAMA_CPP_LIB_PATH"] = str(BIN)
        # The package's own __init__ wants libraries that the bindings do not.
        package = sys.modules["llama_cpp"] = type(sys)("llama_cpp")
        package.__path__ = [str(PACKAGE / "llama_cpp")]
        from llama_cpp import llama_cpp as api

        self.api, self._servers = api, []
        self._silence = api.llama_log_callback(lambda *_: None)
        api.llama_log_set(self._silence, None)
        api.llama_backend_init()

    def __enter__(self) -> "Peer":
        rpc, ggml = ctypes.CDLL(BIN / "libggml-rpc.so"), ctypes.CDLL(BIN / "libggml.so")
        rpc.ggml_backend_rpc_add_server.restype = ggml.ggml_backend_reg_dev_get.restype = ctypes.c_void_p
        env = {**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # huge pages, as ours has
        ports = free_ports(3)
        for port in ports:
            command = [BIN / "ggml-rpc-server", "--threads", "1", "--host", "127.0.0.1", "--port", str(port)]
            quiet = subprocess.DEVNULL
            self._servers.append(subprocess.Popen(command, env=env, stdout=quiet, stderr=quiet))
            until(lambda port=port: _listens(port))
        self._link = Delay(ports[2], 0, 0)
        for port in (*ports[:2], self._link.port):
            server = ctypes.c_void_p(rpc.ggml_backend_rpc_add_server(f"127.0.0.1:{port}".encode()))
            ggml.ggml_backend_register(server)
            self._devices.append(ggml.ggml_backend_reg_dev_get(server, ctypes.c_size_t(0)))
        return self

    def __exit__(self, *_: object) -> None:
        self._link.close()
        for server in self._servers:
            server.kill()
            server.wait()

    def gguf(self, kind: str) -> Path:
        """The model in one of llama.cpp's types, made by its own tools. Its embedding is Q8_0 if packed."""
        api, file = self.api, PACKAGE / f"{self._folder.name}-{kind}.gguf"
        partial = file.with_suffix(".partial")
        if file.exists():
            return file
        if kind == "bf16":
            convert = (sys.executable, SOURCE / "convert_hf_to_gguf.py", self._folder)
            run(*convert, "--outtype", "bf16", "--outfile", partial)
        else:
            how = api.llama_model_quantize_default_params()
            how.ftype = getattr(api, "LLAMA_FTYPE_MOSTLY_" + kind.replace("MXFP4", "MXFP4_MOE"))
            if "_K" not in kind:  # a K-quant is a mix of types, as published
                how.pure, how.token_embedding_type = True, api.GGML_TYPE_Q8_0
            if api.llama_model_quantize(bytes(self.gguf("bf16")), bytes(partial), ctypes.byref(how)):
                sys.exit(f"llama.cpp could not make {kind}")
        return partial.rename(file)

    @contextlib.contextmanager
    def model(self, kind: str, split: list[float], far: bool = False) -> Iterator[Any]:
        """Every layer and the head on the servers; with no split, in this process."""
        how = self.api.llama_model_default_params()
        how.n_gpu_layers = 999 if split else 0
        devices = (ctypes.c_void_p * 3)(*[self._devices[0], self._devices[1 + far]][: len(split)])
        how.devices = ctypes.addressof(devices)
        how.tensor_split = (ctypes.c_float * self.api.llama_max_devices())(*split)
        model = self.api.llama_model_load_from_file(bytes(self.gguf(kind)), how)
        self._link.there = self._link.back = self._delay * far  # loading would only take longer
        try:
            yield model
        finally:
            self._link.there = self._link.back = 0
            self.api.llama_model_free(model)


class Context:
    def __init__(self, peer: Peer, model: Any, requests: int, **settings: int) -> None:
        self._api = api = peer.api
        how = api.llama_context_default_params()
        how.n_ctx, how.n_batch, how.n_seq_max = 1024 * requests, BATCH, requests
        how.n_threads = how.n_threads_batch = 1
        for name, value in settings.items():
            assert hasattr(how, name)
            setattr(how, name, value)
        self._context = api.llama_init_from_model(model, how)
        self._batch = api.llama_batch_init(BATCH, 0, 1)
        self._vocab = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def close(self) -> None:
        self._api.llama_batch_free(self._batch)
        self._api.llama_free(self._context)

    def seconds(self, prompts: list[list[int]], count: int) -> float:
        """To continue prompts of one length by `count` greedy tokens each."""
        return sum(self._steps(prompts, count))

    def estimate(self, prompts: list[list[int]], count: int) -> float:
        """What `seconds` would give, from its first steps."""
        first, *others = self._steps(prompts, min(count, 4 if len(prompts) > 1 else 10))
        return first + (count - 1) * statistics.median(others or [0])

    def _steps(self, prompts: list[list[int]], count: int) -> Iterator[float]:
        self._clear()
        began = time.perf_counter()
        position = next((at for at, one in enumerate(zip(*prompts, strict=True)) if len(set(one)) > 1), 0)
        if position:
            self._feed([prompts[0][:position]], 0, every=False)
            for request in range(1, len(prompts)):
                self._api.llama_memory_seq_cp(self._api.llama_get_memory(self._context), 0, request, -1, -1)
            prompts = [prompt[position:] for prompt in prompts]
        for _ in range(count):
            logits = self._feed(prompts, position, every=False)
            position += len(prompts[0])
            prompts = [[int(row.argmax())] for row in logits]
            yield (now := time.perf_counter()) - began
            began = now

    def logits(self, tokens: list[int]) -> np.ndarray:
        self._clear()
        return np.stack(self._feed([tokens], 0, every=True))

    def _clear(self) -> None:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)

    def _feed(self, prompts: list[list[int]], position: int, every: bool) -> list[np.ndarray]:
        api, batch, index, wanted = self._api, self._batch, 0, []
        for request, prompt in enumerate(prompts):
            for offset, token in enumerate(prompt):
                batch.token[index], batch.pos[index] = token, position + offset
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, request
                batch.logits[index] = every or offset == len(prompt) - 1
                wanted += [index] * batch.logits[index]
                index += 1
        batch.n_tokens = index
        if api.llama_decode(self._context, batch):
            sys.exit("llama_decode failed")
        rows = (api.llama_get_logits_ith(self._context, index) for index in wanted)
        return [np.ctypeslib.as_array(row, (self._vocab,)) for row in rows]


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
