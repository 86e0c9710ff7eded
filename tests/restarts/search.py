"""Draw jobs and kills from seeds, and compare each killed job with the unkilled one.

python -m tests.restarts.search [--jobs 1000] [--first SEED] [--ranks 1|2]

Without `--ranks` the jobs run in this process. With it they run in real ones, under real signals.
"""

import argparse
import logging
import random
import sys
import tempfile
import warnings
from collections import Counter
from functools import partial

import torch

from tests.restarts.jobs import Job, differences, draw_job
from tests.restarts.kills import KINDS, Kill, in_real_processes, in_this_process


def draw_kills(generator, moments):
    """One to five. Some come just after a start, and some near the end."""
    count = generator.randint(1, 5)
    reaches = [moments // 15, moments // count, moments // count, moments // 2, moments]
    return [
        Kill(
            generator.randint(1, generator.choice(reaches)),
            generator.choice(KINDS),
            generator.randrange(2),
            generator.choice([0, round(generator.uniform(0, 0.01), 4)]),
        )
        for _ in range(count)
    ]


def faults(options, kills, attempt=in_this_process, expected=None):
    """How the job ends otherwise for the kills. Then its command runs once more, which must change nothing."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        expected = expected or attempt(options, f"{folder}/whole")[0]
        try:
            for kill in kills:
                attempt(options, f"{folder}/parts", kill)
            results = {name: attempt(options, f"{folder}/parts")[0] for name in ("restarted", "run again")}
        except Exception as error:
            return [repr(error)]
    is_saved_by_kills = options.get("on_exception") and any(kill.kind != "SIGKILL" for kill in kills)
    first = int(options.get("saver") == "time" or bool(is_saved_by_kills))
    comparable = {name: {**each, "files": each["files"][first:]} for name, each in {**results, "": expected}.items()}
    return [found for name in results for found in differences(comparable[name], comparable[""], name)]


def shrink(options, kills, fails):
    """The smallest job that still `fails`: no option and no kill can be left out of it, or be a plain SIGKILL."""
    for name in options:
        if fails(fewer := {key: value for key, value in options.items() if key != name}, kills):
            return shrink(fewer, kills, fails)
    for place, kill in enumerate(kills):
        for instead in ([], [Kill(kill.moment)]):
            if instead != [kill] and fails(options, simpler := [*kills[:place], *instead, *kills[place + 1 :]]):
                return shrink(options, simpler, fails)
    return options, kills


def try_seed(seed, attempt=in_this_process, leave_out=(), shrinking=True):
    """None, or a report of the smallest job that fails."""
    generator = random.Random(seed)
    options = {name: value for name, value in draw_job(generator).items() if not {name, value} & {*leave_out}}
    with tempfile.TemporaryDirectory(dir=".") as folder:
        expected, moments = attempt(options, f"{folder}/whole")
    kills = draw_kills(generator, moments)
    if not (found := faults(options, kills, attempt, expected)):
        return None
    if shrinking:
        options, kills = shrink(options, kills, partial(faults, attempt=attempt))
        found = faults(options, kills, attempt) or found
    return f"seed {seed}: faults({options}, {kills})\n    " + "\n    ".join(_first_of_each_part(found))


def _first_of_each_part(found):
    seen = Counter()
    for line in found:
        seen[part := tuple(line.split("/")[:2])] += 1
        if seen[part] == 1:
            yield line[:200]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--ranks", type=int, choices=[1, 2])
    parser.add_argument("--without", nargs="+", default=[], help="options or values that no job gets")
    parser.add_argument("--no-shrinking", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # a forked process would hang in the parent's threads
    attempt = partial(in_real_processes, ranks=args.ranks) if args.ranks else in_this_process
    with tempfile.TemporaryDirectory(dir=".") as folder:
        Job({}, folder).fit()  # the first fit imports much, and each child would do so again
    failed = 0
    for seed in range(args.first, args.first + args.jobs):
        if report := try_seed(seed, attempt, args.without, not args.no_shrinking):
            failed += 1
            print(report, flush=True)
    print(f"{args.jobs} jobs, {failed} with a difference")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
