"""The command line."""

import sys

from trl_gqa_adapter.cli import doctor, launcher

USAGE = """\
usage: python -m trl_gqa_adapter run SCRIPT [ARGS ...]     run a script, unedited, with the patches on
       python -m trl_gqa_adapter run -m MODULE [ARGS ...]  the same for a module
       python -m trl_gqa_adapter doctor                    print versions and patches, and run a self-test"""


def main(arguments: list[str]) -> int:
    # Not argparse: everything after the script's name belongs to the script, `--help` and `--` included.
    match arguments:
        case ["run", "-m", module, *rest]:
            return launcher.run_module(module, rest)
        case ["run", script, *rest] if not script.startswith("-"):
            return launcher.run_script(script, rest)
        case ["doctor"]:
            return doctor.report()
        case ["-h" | "--help"] | ["run" | "doctor", "-h" | "--help"]:
            print(USAGE)
            return 0
    print(USAGE, file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
