"""Operators and arrays in, a record out."""
