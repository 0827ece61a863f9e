# The shape of a pen stroke, from points at uneven times with some cells empty, by a recurrent network.
task: sequences
data:
  file: builtin:strokes       # or your own long table
  group: stroke               # the column that tells the records apart
  time: t
  target: shape               # one label or number for each record; every other column is a feature
model:
  kind: rnn
