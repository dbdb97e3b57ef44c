"""Changing the training audio anew in each epoch: its speed, room, background, level and channel."""
