"""`Writer(resume=...)`: any number of workers add to one evaluation, and share out what is left.

`worker` commits what is logged. `sharing` and `lockstep` decide which ids `remaining` yields.
"""
