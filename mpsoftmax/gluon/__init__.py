"""The head and its trainer for MXNet Gluon."""
