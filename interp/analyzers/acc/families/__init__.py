"""How the circuits of many prompts differ, and what they share."""
