"""One module an agent framework. Importing this package loads none of them."""
