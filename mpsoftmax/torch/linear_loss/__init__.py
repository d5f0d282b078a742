"""`linear_cross_entropy`: an output layer and its loss, a chunk of the batch's rows at a time."""
