"""How a requirement's URL is shown."""

import pytest

from flodl_deploy.supply.direct import Direct
from flodl_modules.module_utils.base.diffs import MASK


@pytest.mark.parametrize("login", ["t0ken", "me:pa55", "me:p@55"])
def test_a_login_is_masked(login):
    assert str(Direct.parse(f"git+https://{login}@git.test/a@v1")) == f"git+https://{MASK}@git.test/a@v1"


@pytest.mark.parametrize("url", ["git+https://me:${TOKEN}@git.test/a@v1", "git+ssh://git@git.test:22/a@v1"])
def test_a_url_without_a_secret_can_be_copied_into_the_cluster_file(url):
    assert str(Direct.parse(url)) == url
