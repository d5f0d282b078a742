"""`mpsoftmax check`: the heads against a dense float64 model, on a user's own devices."""
