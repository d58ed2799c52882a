"""The stages of an HSTU layer."""
