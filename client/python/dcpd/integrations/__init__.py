"""dcpd inside training frameworks. Each module imports its framework."""
