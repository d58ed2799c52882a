"""The report for people: `sections` decides what is said, and each format lays it out."""
