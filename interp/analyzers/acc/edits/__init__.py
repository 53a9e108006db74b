"""Ablating and boosting the signals of a circuit."""
