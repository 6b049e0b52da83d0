"""Ridge solvers, exact and restricted to given centers: checked data in, records out."""
