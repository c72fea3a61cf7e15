"""The `thresher` command."""

import signal
import sys

from thresher import _core


def main() -> int:
    # Python's own handler would never get to run.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _core.main(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
