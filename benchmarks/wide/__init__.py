"""The wide benchmark: many families, batches, interfaces and peers in one table."""
