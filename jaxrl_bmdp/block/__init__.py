"""Algorithms for Block MDPs, one module each."""
