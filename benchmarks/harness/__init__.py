"""What the timing scripts share: tasks, a worker process, clocks, references and tables."""
