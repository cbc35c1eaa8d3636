"""Where the work of one call to the package is done: in this process, in a pool, or on the user's executor.

Start with `pool.py`, which hands out tasks, and then `worker.py`, which does them. Nothing here knows any statistics.
"""
