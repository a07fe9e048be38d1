"""Statistics from stored results: rankings, the correlation between scores, and the human signature."""
