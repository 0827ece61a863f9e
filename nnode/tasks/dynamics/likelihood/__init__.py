"""Fitting by maximum likelihood, with noise models, random effects and process noise.

A *block* is a window with unknowns of its own, its *locals*: its random effects, then any fitted start.

| Module | Job |
|---|---|
| `variability` | The sizes of the measurement noise and of the random effects |
| `kalman`, `filtering` | The extended Kalman filter, for process noise |
| `innovations`, `differences` | Each observation's residual and variance, and their derivatives |
| `recursion` | The same derivatives for a filter with many weights |
| `conditional`, `marginal` | The most likely locals; −2 ln L with its gradient and Fisher information |
| `fit`, `stage` | The attempts, and the estimates |
| `black_box` | What differs in the fit of a Neural SDE |
| `prediction`, `paths` | Free runs and their intervals |
"""
