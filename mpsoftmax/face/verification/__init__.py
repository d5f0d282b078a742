"""Scores a model on pairs of faces: same person, or not."""
