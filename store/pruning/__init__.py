"""Making a window, with no I/O. `pipeline` runs the stages in order."""
