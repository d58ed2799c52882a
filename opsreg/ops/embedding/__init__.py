"""Hash tables of ids, and the rows that belong to their slots."""
