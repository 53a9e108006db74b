"""From models, stores, shadows and matrices to features of the same items, divided for fitting and testing."""
