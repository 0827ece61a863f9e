"""Three views of one call of a Python function.

| Module | Sees | When |
|---|---|---|
| `dispatcher`, `aten` | Every tensor op, from which `aten` makes a `signature` | When it is new |
| `calls` | The torch functions that Python calls, and their arguments | On every use, as a cheap guard |
| `frames`, `effects`, `counters` | Changes to Python objects | On every use |
"""
