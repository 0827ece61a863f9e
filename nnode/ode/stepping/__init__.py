"""The numerical method, written once for both executors.

Python runs these modules over torch tensors, and the compiler turns them into machine code over tiles of
rows. They therefore keep to the subset of Python that `nnode.compiler.native.methods` describes.

| Module | Job |
|---|---|
| `scheme` | A Runge-Kutta method, and its transpose, as a table of linear combinations |
| `executor` | The operations on whole states that the others ask for |
| `formulas` | The error norm, dense output and inputs |
| `stepper` | Takes steps, explicit and implicit |
| `rows`, `clock` | The state of step size control |
| `step_control`, `controller` | Chooses each row's steps, and the substeps of its reverse sweep |
| `adjoint` | Pulls a cotangent back through the steps, to within a tolerance |
"""
