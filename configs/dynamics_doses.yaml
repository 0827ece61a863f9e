# Many subjects, each with its own doses and sampling times. The truth is CL = 0.1 and V = 0.8.
task: dynamics
data:
  file: builtin:doses
  group: subject
  time: time
  outputs: [conc]
  covariates: [weight]
  impulses: {body: dose}  # adds the column's value to the state at that row's time
model:
  kind: equations
  parameters: {CL: {init: 1, min: 0}, V: {init: 1, min: 0}}
  equations: {body: -CL/V*body}
  initial: {body: 0}
  observe: {conc: body/(V*weight)}
