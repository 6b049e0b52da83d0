"""Selection and optimization of the centers of a model of a given size."""
