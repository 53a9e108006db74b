"""DIAL (Directional Intervention, Asymptotically Limited): a steering adapter that no control can push past a bound."""
