"""Noise schedules, solvers, samplers, distances and random streams: pure tensor maths.

Images are (batch, channels, height, width). Times are (batch,) in fp64, and time 0 is data.
"""
