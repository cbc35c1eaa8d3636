"""Where the work of one call is done: in this process, in a pool, or on the user's executor.

Start with `pool.py`. Nothing here knows any statistics.
"""
