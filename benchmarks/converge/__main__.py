"""sudo .venv/bin/python -m benchmarks.converge --keep"""

import argparse

from .keep import keep
from .lab import open_lab


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=16)
    parser.add_argument("--keep", action="store_true", required=True)
    with open_lab(parser.parse_args().hosts) as lab:
        keep(lab)


if __name__ == "__main__":
    main()
