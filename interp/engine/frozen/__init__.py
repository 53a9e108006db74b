"""One pass as a linear map: attention patterns, norm scales and the slopes of activations are held fixed."""
