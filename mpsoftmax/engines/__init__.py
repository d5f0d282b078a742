"""The implementations of `core.engine.Engine`, and what they need from their array library."""
