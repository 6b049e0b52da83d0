"""The two kinds of space and their functions."""
