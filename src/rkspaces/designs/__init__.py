"""Design matrices of sparse fits: one class for each matrix structure, and the planner that selects one."""
