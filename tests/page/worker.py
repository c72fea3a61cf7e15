"""An elastic worker that steps until its input is closed, and then finishes.

Its arguments are JSON: the replica's options, the seconds of a step, and what it logs beside a loss
that falls with the step.
"""

import json
import select
import sys

import numpy as np

import thresher

options, seconds, logged = map(json.loads, sys.argv[1:])
random, weights = np.random.default_rng(), np.ones(5000, np.float32)
with thresher.Replica(weights, elastic=True, **options) as replica:
    while not select.select([sys.stdin], [], [], seconds)[0]:
        weights += 0.01 * random.standard_normal(len(weights), np.float32)
        replica.after_step()
        replica.log(loss=1 + 100 / (100 + replica.step), **logged)
    replica.finish()
