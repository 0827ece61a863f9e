# When to exercise a Bermudan call on the better of two assets, with a residual network for each date. It is worth 13.90.
task: stopping
problem:
  process: {kind: gbm, assets: 2, spot: 100, rate: 0.05, dividend: 0.1, volatility: 0.2}
  payoff: max(max(S) - 100, 0)   # discounted at the process's rate
  maturity: 3
  dates: 9
model:
  kind: resnet
