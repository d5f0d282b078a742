"""Writes a trained trunk in the formats that deployments read."""
