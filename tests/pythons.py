"""Other Pythons than the one that runs the tests, from conda-forge."""

import asyncio

import rattler

OLDEST = "3.8"  # on a host
NEWEST = "3.14"  # on the control node, where pip then takes the newest ansible-core


def install_python(folder, version):
    """Returns its prefix."""
    build = "*_cp314" if version == "3.14" else "*"  # not the free-threaded one

    async def install():
        records = await rattler.solve(
            ["conda-forge"], [f"python {version}.* {build}"], virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, folder / "prefix", cache_dir=folder / "cache", show_progress=False)

    asyncio.run(install())
    return folder / "prefix"
