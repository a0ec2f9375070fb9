from tests.support.agents import closing, proxied  # noqa: F401
