from tests.deploy.conftest import cache

__all__ = ["cache"]
