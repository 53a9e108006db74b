"""Prompts, and how text, chats, answers, images and sounds become a model's inputs."""
