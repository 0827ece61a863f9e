"""The fused executor, which runs a compiled field and the whole stepping loop as machine code.

| Module | Job |
|---|---|
| `running` | Compiles the field, and follows its branches |
| `checking` | Checks the finished solve against the real field |
| `launch` | Hands one problem to the compiled code, forwards and backwards |
| `job`, `layout` | Lay out the memory, and share the tiles of rows among threads |
| `passes` | One tile's solve and reverse sweep, with its tape |
| `workspace`, `linear` | A tile's memory, and arithmetic on its states |
| `forward`, `tile` | Its steps, and their reverse sweep |
| `arenas` | Memory that outlives a solve |
"""
