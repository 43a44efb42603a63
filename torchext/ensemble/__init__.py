"""`Ensemble`: many modules of one structure, run and trained as one."""
