"""`task: dynamics`: fit a model of a system to records of it in time, and score it by simulation.

A *record* is one experiment. A *point* is one time of one record, which several rows of the file may share.
A *window* is a stretch of a record, its *node* is the state at its first point, and the *horizon* is the most
observed points in a window. A *free run* simulates a whole record, and sees only the outputs of its warm-up.

| Modules | Job |
|---|---|
| `settings`, `layouts`, `records`, `splits`, `scales`, `windows` | From a table to tensors |
| `kinds`, `systems` | The models |
| `simulation`, `residuals`, `shooting`, `free_run` | Simulate windows, and compare them with the data |
| `fit`, `baseline` | What every fit shares, and the linear baseline |
| `schedule`, `state`, `initialisation`, `multistart`, `stage`, `stability` | Fitting by multiple shooting |
| `amortised` | Fitting a model whose initial state comes from an encoder |
| `likelihood` | Fitting with noise models, random effects and process noise |
| `uncertainty`, `intervals`, `simulator` | Intervals of parameters and of predictions |
| `results`, `verdicts`, `plots`, `checks`, `resampling` | Scores and the report |
| `task`, `diagnostics`, `portable` | Prediction and export |
"""
