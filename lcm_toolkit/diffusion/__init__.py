"""Noise schedules, solvers, distances and random streams: pure tensor maths."""
