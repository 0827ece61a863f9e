"""Kill training at random moments, resume it, and compare its weights and curve with an unbroken run's."""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import ROOT, command, start
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

CHAIN = "train.optimizer=[{name: adam, steps: 60}, {name: lbfgs, steps: 12}, {name: lm, steps: 12}]"
DEFAULT = [ROOT / "configs/dynamics_neural_ode.yaml", CHAIN, "model.width=8"]


def outcome(run):
    events = EventAccumulator(str(run / "tensorboard"), purge_orphaned_data=False).Reload()
    return (run / "model.safetensors").read_bytes(), [(e.step, e.value) for e in events.Scalars("train/loss")]


def begun(run, arguments):
    """A training process that has just made its run folder."""
    line = ["train", *arguments, "train.checkpoint_every=7", "--out", run]
    process = start(*line, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while not (run / "run.json").exists():
        if process.poll() is not None:
            sys.exit(f"Training did not start. See why with: nnode check {arguments[0]}")
        time.sleep(0.002)
    return process


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", nargs="*", default=DEFAULT, metavar="CONFIG [key=value ...]")
    parser.add_argument("--kills", type=int, default=20)
    arguments, rng, kills, identical = parser.parse_args(), random.Random(0), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        # The first run may compile the solver, so the second gives the span.
        for name in ("first", "unbroken"):
            process, began = begun(Path(folder, name), arguments.train), time.monotonic()
            process.wait()
        span, expected = time.monotonic() - began, outcome(Path(folder, "unbroken"))
        while kills < arguments.kills:
            run, moment = Path(tempfile.mkdtemp(dir=folder)), rng.uniform(0, span)
            how = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
            process = begun(run, arguments.train)
            time.sleep(moment)
            process.send_signal(how)
            if (code := process.wait()) == 0:
                span = moment  # It had finished, so this kill does not count.
                continue
            kills += 1
            command("resume", run)
            identical += (same := outcome(run) == expected)
            verdict = "identical" if same else "DIFFERENT"
            print(f"{how.name} at {moment:.2f} of {span:.2f} s, exit {code}: {verdict}", flush=True)
    print(f"{identical} of {arguments.kills} resumed runs are identical to the unbroken one.")
    return identical < arguments.kills


if __name__ == "__main__":
    sys.exit(main())
