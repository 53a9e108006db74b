"""`probe-transfer`: moves a linear probe to another model."""
