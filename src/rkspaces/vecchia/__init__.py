"""Orderings and conditioning sets for Vecchia approximations."""
