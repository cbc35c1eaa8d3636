"""Sample spaces: where a variable's values lie, and the scale on which a local rule scores them.

Start with `base.py`. Each kind of space has a file of its own, and `choice.py` reads the user's ``support=``.
"""
