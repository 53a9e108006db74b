"""Support for TransformerLens, nnsight, SAELens and Ray. Each library is imported only when it is used."""
