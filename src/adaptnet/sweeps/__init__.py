"""Checks jobs, plans their packs, trains them and returns the outcomes. Start at `run.launch`."""
