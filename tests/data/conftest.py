import pytest

from .lab import BINDS, prepare_far_end


@pytest.fixture(scope="package")
def bed(make_bed):
    """h1 to h3 train. h4 is the far end, where the user `store` has the data and the source."""
    with make_bed(4, binds=BINDS) as bed:
        prepare_far_end(bed["h4"])
        yield bed
