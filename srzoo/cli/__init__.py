"""The command line: parses flags, and prints tables and progress. No other package prints."""
