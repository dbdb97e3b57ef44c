"""The operations that layers are made of, and the devices that run them."""
