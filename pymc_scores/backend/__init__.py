"""Run a PyTensor graph on a batch of inputs, without the wait for a compiler.

Start with `compiled.py`. `interpreter.py` turns a graph into a list of NumPy calls, and `kernels.py`, `elementwise.py`,
`batch_kernels.py` and `loops.py` hold fast calls for single operations. `graphs.py` prepares a graph to be batched.
"""
