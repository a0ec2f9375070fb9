"""The one place where the parts meet.

`Context` is a stream of messages, and `Conversation` is the main one with all that contexts share.
Behind each is an `Engine`, which records messages, matches histories, builds prompts and dispatches
calls on the conversation's one `Core`. The ways in reach all this through a `Port`.
"""
