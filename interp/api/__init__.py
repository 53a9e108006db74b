"""The front door. Each verb is imported from its own module when it is first used."""
