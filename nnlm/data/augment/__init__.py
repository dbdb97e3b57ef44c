"""Changing the training audio anew in each epoch: its speed, room, noise and level."""
