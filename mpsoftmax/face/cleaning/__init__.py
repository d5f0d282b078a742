"""Finds wrong labels, split people, duplicates and test people in a data set."""
