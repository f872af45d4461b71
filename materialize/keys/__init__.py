"""The key: a hash of everything that decides the samples, kept as named ingredients."""
