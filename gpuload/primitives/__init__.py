"""What transforms are made of: lazy volumes, the few operations on them, and the launches that evaluate them.

Everything here works on many samples at once, the *rows*. Arrays of per-row values have the rows on their last axis,
where a length of 1 stands for all rows.
"""
