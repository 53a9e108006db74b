"""`outcome`: predicts how reasoning will end from a probe's trajectory."""
