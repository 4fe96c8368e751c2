"""Writing conversations to files, a module for each kind."""
