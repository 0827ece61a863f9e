# Each subject has a clearance and a volume of its own, and the noise grows with the concentration.
task: dynamics
data:
  file: builtin:doses
  group: subject
  time: time
  outputs: [conc]
  impulses: {body: dose}
model:
  kind: equations
  parameters:
    CL: {init: 3, min: 0, varies: true}
    V: {init: 100, min: 0, varies: true}
  equations: {body: -CL/V*body}
  initial: {body: 0}
  observe: {conc: body/V}
  noise: {conc: proportional}
