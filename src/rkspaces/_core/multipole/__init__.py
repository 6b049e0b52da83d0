"""Compiled loops of the fast multipole product."""
