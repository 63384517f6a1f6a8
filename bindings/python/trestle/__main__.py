"""The `trestle` command of an installed wheel."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores these, and the command would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    program = Path(__file__).parent.parent / ".trestle_nn.mesonpy.libs/trestle/trestle"
    if not program.exists():
        sys.exit("error: this package was not installed by pip; run the build's own trestle")
    os.execv(program, (program, *sys.argv[1:]))


if __name__ == "__main__":
    main()
