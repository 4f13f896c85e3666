"""Quantizing a whole model: what is asked for, statistics of its data, smoothing, and the driver."""
