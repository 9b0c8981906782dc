from tests.deploy.conftest import cache, tiny

__all__ = ["cache", "tiny"]
