"""Distillation methods: their settings, defaults and losses."""
