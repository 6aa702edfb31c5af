"""The encoder inside other stacks. Importing this package imports none of them."""
