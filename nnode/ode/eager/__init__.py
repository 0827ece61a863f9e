"""The torch executor, which takes any field, dtype and device.

| Module | Job |
|---|---|
| `executor` | The stepper's operations as torch calls |
| `outputs`, `linear` | Its dense output, and the linear algebra of implicit stages |
| `swept` | Keeps a graph for each evaluation, and pulls back through them under error control |
| `unrolled` | Leaves the whole solve to autograd, for the few fields that need that |
| `graphs` | Finds the tensors that an evaluation depends on |
| `running` | Chooses between the two, and whether rows share their steps |
"""
