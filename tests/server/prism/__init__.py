"""A package, so that the browser is shared by these tests and closed before any others run.

Playwright keeps an event loop running in the main thread, where `asyncio.run` would then fail.
"""
