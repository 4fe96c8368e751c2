"""A module or a package for each agent framework, and `run` for what they share. This one imports none of them."""
