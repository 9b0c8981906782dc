"""Installs pip into one of ansible-test's environments, with the pip that Python comes with.

ansible-test runs the script of this purpose that it finds in its cache, and else downloads one from a host of
its own. With this one it needs only the package index.
"""

import ensurepip
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    wheels = [*Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl")]
    wheels += Path("/usr/share/python-wheels").glob("pip-*.whl")  # Debian's place for it
    sys.path.insert(0, str(wheels[0]))
    given = [word for word in sys.argv[1:] if word not in ("--no-setuptools", "--no-wheel")]
    sys.argv[1:] = ["install", "--ignore-installed", *given]
    runpy.run_module("pip", run_name="__main__", alter_sys=True)
