"""Compiled loops. They take only arrays, run without the GIL and do not check shapes."""
