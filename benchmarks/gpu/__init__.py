"""`make gpu`: checks and times the whole project on whatever NVIDIA card there is."""
