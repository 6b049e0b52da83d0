"""Row norms and the inner solvers of the group lasso."""
