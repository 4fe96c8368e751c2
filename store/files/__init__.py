"""Other tools' files, and telling which format they are in."""
