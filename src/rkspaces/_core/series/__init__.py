"""Linear-time sweeps over sorted inputs in one dimension."""
