"""Compiles a torch function of a batch of rows into checked, differentiable machine code.

It knows nothing of differential equations or of training. In the order of the data's path:

| Part | Job |
|---|---|
| `tracing` | Sees what one call of the function does |
| `translation` | Turns that into a graph for one row |
| `ir` | The graph, with forward and reverse mode |
| `backend` | Lowers the graph to instructions, and interprets them on tiles of rows |
| `verification` | Compares a new program with torch |
| `specialising` | Ties these together, and caches the results |
| `native` | Compiles the interpreter, and its users' loops, from Python source |
| `transfer` | Moves tensors to the host, where programs run, and back |
| `internals` | The private names of torch |
"""
