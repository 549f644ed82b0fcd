"""Representation learning: decoders, their objectives, candidate proposals and model selection."""
