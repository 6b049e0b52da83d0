"""Least squares on a fixed set of centers, reduced to moments of the centers' size in one pass over the data."""
