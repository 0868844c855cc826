"""The command line: arguments, exit statuses and printing."""
