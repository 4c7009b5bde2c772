"""Tables and saved files."""
