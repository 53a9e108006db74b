"""`first-token`: a probe at the first thinking token."""
