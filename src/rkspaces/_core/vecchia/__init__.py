"""Compiled loops of the Vecchia approximation and of local kriging."""
