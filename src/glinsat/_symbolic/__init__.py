"""What can be learned from where the entries lie: blocks, uneliminated columns, orderings and fill-in."""
