"""The verbs of `interp`. Each is imported from its own module when it is first used."""
