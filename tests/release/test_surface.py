"""Whatever a program could name in the last release is still there."""

from pathlib import Path

from surface import surface

# Parameters of the release, and the defaults that they have now.
# CHANGELOG.md tells users what to do.
CHANGED = {
    # None stands for the same values in these four.
    "thresher.Client.__init__ density KEYWORD_ONLY 0.01": "None",
    "thresher.Client.__init__ grain KEYWORD_ONLY 1": "None",
    "thresher.Client.__init__ heartbeat_timeout KEYWORD_ONLY 30.0": "None",
    "thresher.Client.__init__ wire KEYWORD_ONLY 'bf16'": "None",
    # It was required, and `url` can now take its place.
    "thresher.Client.__init__ servers KEYWORD_ONLY <class 'inspect._empty'>": "None",
    "thresher.Replica.__init__ scale_outer_lr KEYWORD_ONLY False": "None",
    "thresher.torch.attach adapt_optimizer KEYWORD_ONLY False": "None",
    "thresher.torch.register adapt_optimizer KEYWORD_ONLY False": "None",
    "thresher.torch.register compression KEYWORD_ONLY None": "150.0",
    "thresher.torch.register density 1 0.02": "None",
}


def test_no_name_default_flag_or_metric_is_gone():
    released = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
    present = surface()
    assert released - present == set(CHANGED)
    now = {" ".join([*line.split()[:3], default]) for line, default in CHANGED.items()}
    assert present >= now
