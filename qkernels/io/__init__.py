"""Checkpoints, and exports for other tools."""
