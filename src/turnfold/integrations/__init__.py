"""Ways in for agent frameworks. Each public module needs its own extra, and imports only that.

`link` is what they share: a conversation whose loop belongs to someone else. `mirror` keeps a
framework's own messages in it, and gives prompts back in the same types.
"""
