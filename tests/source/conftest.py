import pytest

from flodl_modules.module_utils.base.findings import Refusal
from flodl_modules.module_utils.source import stop_build

from .support import Shop


@pytest.fixture
def shop(tmp_path):
    shop = Shop(tmp_path)
    yield shop
    stop_build(shop.folder)


@pytest.fixture
def refused(shop):
    """Calls `shop.ensure`, which must refuse with that code and exit status."""

    def call(code, exit_code, *arguments, **options):
        with pytest.raises(Refusal) as caught:
            shop.ensure(*arguments, **options)
        assert (caught.value.findings[0].code, caught.value.exit_code) == (code, exit_code), caught.value
        return caught.value

    return call
