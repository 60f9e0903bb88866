"""From the messages that sensors send to readings of a node's channels."""
