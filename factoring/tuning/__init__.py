"""The search for a model that needs fewer bytes."""
