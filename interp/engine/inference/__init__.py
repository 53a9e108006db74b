"""Proposes a family record from one traced pass. The self-checks then accept or refuse each part of it."""
