"""Planners for known models."""
