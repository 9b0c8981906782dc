from tests.deploy.conftest import cache, tiny  # noqa: F401
