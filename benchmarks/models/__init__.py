"""The accuracy of what `train`, `tune` and `refresh` make."""
