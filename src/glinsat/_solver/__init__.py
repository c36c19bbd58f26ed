"""The mathematics: each algorithm once, as passes over the columns and rows of one problem."""
