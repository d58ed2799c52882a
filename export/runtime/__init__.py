"""Loads a package, checks each request and runs it."""
