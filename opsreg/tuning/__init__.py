"""The offline search behind `opsreg tune`."""
