"""Estimation of kernel parameters and noise by maximum marginal likelihood."""
