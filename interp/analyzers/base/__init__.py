"""What every analyzer is made of: the protocol, settings, results, artifacts and resumable steps."""
