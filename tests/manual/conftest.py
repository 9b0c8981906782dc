from tests.deploy.conftest import cache, give_environment, tiny

__all__ = ["cache", "give_environment", "tiny"]
