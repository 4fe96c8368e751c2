"""Tables, statements, the two dialects, opening and migrating. All SQL is here."""
