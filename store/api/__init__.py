"""`Store`, `Conversation` and their async forms. Each operation is written once."""
