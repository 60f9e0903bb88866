"""Alerts: rules, and the episodes that they make of a site's predictions."""
