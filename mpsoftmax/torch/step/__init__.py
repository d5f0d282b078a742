"""One call of the head: its inputs, its work in both passes, and its CUDA graphs."""
