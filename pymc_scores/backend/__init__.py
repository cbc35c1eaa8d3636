"""Evaluate a PyTensor graph on many parameter vectors at once, without waiting for a compiler.

Start with `compiled.py`, which is the way in. `interpreter.py` turns a graph into a list of NumPy calls. The function
that runs one operation is called a kernel, and `kernels.py`, `elementwise.py`, `batch_kernels.py` and `loops.py` hold
fast ones. `graphs.py` and `sparse.py` prepare a graph to take a batch of inputs, and `summing.py` makes sums over the
rows of the data cheaper. `colouring.py` finds the diagonal of a Hessian from few evaluations.
"""
