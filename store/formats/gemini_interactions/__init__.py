"""Google's Interactions API, with the history kept here and not at Google."""
