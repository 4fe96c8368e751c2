"""The agent frameworks' own messages. Each has a codec, and they share one set of rules."""
