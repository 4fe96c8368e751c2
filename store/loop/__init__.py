"""What an agent's loop asks of a conversation: windows, sending, replies, summaries and recall."""
