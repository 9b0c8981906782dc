"""ggml's Vulkan backend as hosts get it, and Mesa's software driver to run it on."""

import functools
import os
import zipfile
from pathlib import Path

import pytest

from flodl_deploy.supply.target import Target
from flodl_deploy.supply.wheelhouses import pack_ggml
from flodl_modules.module_utils.base.files import locked, staged
from flodl_modules.module_utils.model.vulkan import GGML_BUILD
from flodl_modules.module_utils.system.gpus.vulkan import MASK
from tests.libtorch.archive import CACHE

DRIVERS = sorted(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
ONLY_SOFTWARE = {"VK_ICD_FILENAMES": os.pathsep.join(map(str, DRIVERS))}  # whatever cards this machine has
SOFTWARE = {**ONLY_SOFTWARE, MASK: "0"}
needs_mesa = pytest.mark.skipif(not DRIVERS and not os.environ.get("CI"), reason="needs mesa-vulkan-drivers")


@functools.cache
def stage_env():
    """For a process that is to find ggml and the software device. ggml is downloaded once, for all runs."""
    folder = CACHE / f"ggml-{GGML_BUILD}"
    with locked(CACHE / "lock", 500):
        if not folder.exists():
            with staged(folder) as partial:
                pack_ggml(partial, Target.here(), "conda-forge", 120)
                with zipfile.ZipFile(next(partial.glob("*.whl"))) as wheel:
                    wheel.extractall(partial)
    paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**SOFTWARE, "PYTHONPATH": os.pathsep.join(paths)}
