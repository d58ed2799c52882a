"""Saved programs, which are exported on one machine and packaged on another."""
