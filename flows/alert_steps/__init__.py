"""Alerts in the cloud and in a replay: the rules file, the state on disk and the outlets."""
