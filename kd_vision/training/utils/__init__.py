"""Process-level support: distributed runs, devices and progress output."""
