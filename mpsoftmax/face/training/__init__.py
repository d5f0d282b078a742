"""The face training job, in Gluon and in PyTorch."""
