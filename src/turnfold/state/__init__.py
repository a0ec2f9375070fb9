"""State derived from the log. Each kind holds its events, its methods and its part of a prompt."""
