"""Eight simulated GPUs for the real mxnet-cu112. README.md, here, says how to use them."""
