"""The command line: `python -m trl_gqa_adapter`, or `trl-gqa-adapter`."""

import argparse
import sys

from trl_gqa_adapter.cli import doctor, export_command, launcher

RUN_USAGE = "%(prog)s SCRIPT [ARGS ...]\n       %(prog)s COMMAND [ARGS ...]\n       %(prog)s -m MODULE [ARGS ...]"
COMMANDS = {
    "run": "Run a script, a module or a command such as `trl sft`, with the patches on in every Python that it starts.",
    "export": "Write an adapter and its base as one folder, for vLLM or transformers to serve.",
    "doctor": "Print the library versions and the patches, and run a self-test.",
}


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    match arguments:  # everything after the script's name belongs to the script, `--help` and `--` included
        case ["run", "-m", module, *rest]:
            return launcher.run_module(module, rest)
        case ["run", target, *rest] if not target.startswith("-"):
            return launcher.run(target, rest)
    parser = argparse.ArgumentParser(prog="trl-gqa-adapter", description="LLaMA-Adapter and NEFTune for TRL.")
    choices = parser.add_subparsers(dest="command", required=True)
    commands = {name: choices.add_parser(name, help=text, description=text) for name, text in COMMANDS.items()}
    commands["run"].usage = RUN_USAGE
    export_command.add_arguments(commands["export"])
    args = parser.parse_args(arguments)
    if args.command == "run":
        commands["run"].error("give a script, a command, or -m and a module")
    return export_command.export(args) if args.command == "export" else doctor.report()


if __name__ == "__main__":
    sys.exit(main())
