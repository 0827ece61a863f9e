"""Machine code from Python source, through llvmlite.

| Module | Job |
|---|---|
| `struct` | C structures whose methods are written in a subset of Python |
| `methods` | Compiles that subset to LLVM |
| `vectors` | A language for SIMD kernels, which those methods can call |
| `library` | Optimises, caches and loads the code |
| `threads` | Runs it on several threads, and keeps Ctrl-C working meanwhile |
"""
