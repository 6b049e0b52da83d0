"""Loops of the dense ridge solvers, built once for each instruction set."""
