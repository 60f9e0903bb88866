"""What the cloud keeps an eye on besides predicting: conflicts, drift, live error and sites."""
