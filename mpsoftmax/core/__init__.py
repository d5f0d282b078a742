"""The sharded softmax, written once over the array verbs that each framework supplies."""
