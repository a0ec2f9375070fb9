"""The one place where the parts meet.

`Context` is a stream of messages, and `Conversation` is the main one with all that contexts
share. Behind each is an `Engine`, whose `recording`, `syncing`, `prompting` and `dispatching` work
on the conversation's one `Core`.
"""
