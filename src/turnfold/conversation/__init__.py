"""The one place where the parts meet.

`Context` is a stream of messages, and `Conversation` is the main one with all that contexts
share. The work is done in `recording`, `syncing`, `prompting` and `dispatching`, on a `Core`.
"""
