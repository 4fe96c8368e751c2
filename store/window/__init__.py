"""Making a window. These stages know no database: they read a conversation through a `Log`."""
