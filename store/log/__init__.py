"""What is stored of a conversation: the queries of each table, one transaction, and the operations on it."""
