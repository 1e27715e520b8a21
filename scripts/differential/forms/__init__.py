"""The operators and functions that statements are made of."""
