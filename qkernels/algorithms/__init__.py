"""Quantizing a whole model: recipes, statistics of its data, transforms, rounders, and the driver."""
