"""accelerate launch recipes/grpo.py [--config FILE] [--section.key VALUE ...]"""

import sys
from pathlib import Path

# Python puts this folder first on the path, where `import grpo` finds this very file, here and in child processes.
recipes = Path(__file__).resolve().parent
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != recipes]

from grpo.cli import main  # noqa: E402

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
