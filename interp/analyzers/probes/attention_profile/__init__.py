"""`attention-profile`: where decoding attends in the prompt, and a probe on that."""
