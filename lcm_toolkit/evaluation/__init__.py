"""Metrics, contact sheets and the HTML report."""
