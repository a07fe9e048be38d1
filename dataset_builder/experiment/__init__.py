"""Import of a user's experiment, and export of a split as images and CSV files."""
