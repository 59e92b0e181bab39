"""Settings: their fields, and how they are read from the command line."""
