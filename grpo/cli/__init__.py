"""The `grpo` command. It parses arguments and calls the Python API."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from grpo.runtime.errors import RankFailed, RunError, UserError, print_uncaught
from grpo.runtime.interrupts import Interrupted

# A command is the function of its name in the module of its name, imported only when it runs.
_COMMANDS = {
    "train": "train a language model; with no settings, the quickstart",
    "sft": "fine-tune a language model on conversations, or on a run's best rollouts",
    "train-reward": "train a reward model on preferences",
    "eval": "measure a policy: mean reward and pass@k",
    "eval-reward": "measure a reward: accuracy on preferences, or ranking within groups",
    "export": "turn a checkpoint into a Hugging Face model, merged or as an adapter",
    "sac": "train SAC on a Gymnasium task",
    "report": "write one HTML page about runs or evaluations",
    "coverage": "check which types of model train, and on which path",
    "recipes": "copy the recipes and launch files into a folder",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Returns its exit status: 2 for a user's mistake, 1 for a failed run, 128 + N after signal N."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="grpo", description="GRPO post-training for Hugging Face language models.")
    commands = parser.add_subparsers(dest="command", required=True)
    for command, summary in _COMMANDS.items():
        commands.add_parser(command, help=summary)
    name = parser.parse_args(argv[:1]).command.replace("-", "_")
    sys.excepthook = print_uncaught
    try:
        run_command = getattr(import_module(f"grpo.cli.{name}"), name)
        run_command(argv[1:])
    except (UserError, RunError) as error:
        if not isinstance(error, RankFailed) or os.environ.get("RANK") == "0":  # once in the main log is enough
            print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as interrupt:
        signal_number = interrupt.signal_number if isinstance(interrupt, Interrupted) else signal.SIGINT
        return 128 + signal_number
    return 0
