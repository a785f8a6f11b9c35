"""Precision, attention and compilation, shared by training and inference."""
