from tests.support.agents import proxied  # noqa: F401
