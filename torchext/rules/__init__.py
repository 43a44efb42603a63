"""Batching rules for rarer operators, one file for each family. `registry` says how to add one."""
