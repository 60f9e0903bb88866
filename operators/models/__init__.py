"""Each model family as encoders for the devices and a head for the cloud."""
