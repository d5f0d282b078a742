"""A word language model whose output layer is the sharded head."""
