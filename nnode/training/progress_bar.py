"""Progress on standard error: a bar in a terminal, and about ten plain lines anywhere else."""

import sys
import time
from collections import Counter

from tqdm import tqdm

from nnode.errors import counted
from nnode.training.record import Progress, Record

SHOWN = {"train/loss": "loss", "validation/loss": "validation"}
MAX_SILENCE = 15.0
"""Outside a terminal, a line is printed at each tenth of the steps, and after this many seconds without."""


class ProgressBar:
    """An observer that shows the progress of `steps` steps, of which `start` were taken before a resume."""

    def __init__(self, steps: int, start: int = 0) -> None:
        self.bar = tqdm(
            total=steps, initial=start, unit="step", leave=False, disable=None, dynamic_ncols=True
        )
        self.planned, self.tenth = steps, 10 * start // steps
        self.printed_at = time.monotonic()
        self.latest: dict[str, float] = {}

    def __call__(self, progress: Progress) -> None:
        self.latest |= {
            label: progress.scalars[name] for name, label in SHOWN.items() if name in progress.scalars
        }
        scores = ", ".join(f"{label} {value:.4g}" for label, value in self.latest.items())
        if not self.bar.disable:
            self.bar.total = progress.steps
            self.bar.set_description_str(progress.stage, refresh=False)
            self.bar.set_postfix_str(scores, refresh=False)
            self.bar.update(progress.step - self.bar.n)
        elif (tenth := 10 * progress.step // progress.steps) > self.tenth or (
            time.monotonic() > self.printed_at + MAX_SILENCE
        ):
            self.tenth, self.printed_at = tenth, time.monotonic()
            print(
                f"{progress.stage}: step {progress.step}/{self.planned}, {scores}",
                file=sys.stderr,
                flush=True,
            )

    def finish(self, record: Record) -> None:
        """Remove the bar, and say why training took fewer steps than were planned, if it did."""
        self.close()
        reasons = [
            reason if len(record.lengths) == 1 else f"in {counted(count, 'stage')}, {reason}"
            for reason, count in Counter(record.early_stops).items()
        ]
        if reasons:
            taken = f"Stopped early, after {record.steps} of {self.planned} steps"
            print(f"{taken}: {'; '.join(reasons)}.", file=sys.stderr, flush=True)

    def close(self) -> None:
        """Remove the bar from the terminal."""
        self.bar.close()
