"""Turns WordNet 3.0's nouns (Princeton University) into question and answer rows, for `benchmarks.learning`.

python -m benchmarks.wordnet_definitions WORDNET/data.noun definitions.jsonl
"""

import argparse
import json
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nouns", type=Path, help="WordNet's data.noun (Debian: the wordnet-base package)")
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    synsets = [line for line in args.nouns.read_text(encoding="utf-8").splitlines() if not line.startswith(" ")]
    with args.output.open("w", encoding="utf-8") as output:
        for line in synsets[::40]:
            fields, gloss = line.split(" | ", 1)
            noun = fields.split()[4].replace("_", " ")
            print(json.dumps({"question": f"Define {noun}.", "answer": gloss.split(";")[0].strip()}), file=output)


if __name__ == "__main__":
    main()
