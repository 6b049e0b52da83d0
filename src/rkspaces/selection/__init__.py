"""Model selection: split plans for cross-validation, and the search over `reg`."""
