"""Networks that turn a face into an embedding, described once and built in either framework."""
