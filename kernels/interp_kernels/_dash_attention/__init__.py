"""DashAttention (Huang et al., arXiv 2605.18753): each token attends to the chunks that entmax picks for it."""
