"""The certificates, access rules and broker settings that `enrol` writes."""
