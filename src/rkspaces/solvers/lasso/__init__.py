"""The group lasso: the working-set loop, its inner solvers, losses and penalties."""
