"""Factorizations of a Gram matrix plus noise, and the planner that selects one."""
