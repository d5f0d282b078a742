"""`linear_cross_entropy` and `linear_log_probs`: an output layer, a chunk of rows at a time."""
