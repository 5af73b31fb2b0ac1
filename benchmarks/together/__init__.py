"""Checks the features together, in runs where each value of a feature meets each value of every other.

`features` lists the values, `checks` compares a run with one device, and `cover` chooses the runs.
"""
