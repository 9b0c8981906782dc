from tests.deploy.conftest import cache, give_environment, tiny  # noqa: F401
