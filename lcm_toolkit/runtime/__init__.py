"""Precision, attention, graphs, tangents and processes."""
