"""`export` on the command line."""

import argparse
import signal
import sys
import warnings

from trl_gqa_adapter.errors import AdapterError, SeamError
from trl_gqa_adapter.patches import patch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", metavar="ADAPTER", help="the adapter's folder or Hub name")
    parser.add_argument("folder", metavar="OUT", help="a folder that is empty or does not exist yet")
    parser.add_argument("--base", help="a base in full precision to use in place of the one that trained")
    parser.add_argument("--tokenizer", help="a tokenizer's folder or Hub name, in place of the one that trained")
    parser.add_argument("--below", help="the adapter that this one was stacked on, if it is not where this one says")
    parser.add_argument(
        "--dtype", choices=["auto", "bfloat16", "float16", "float32"], default="auto", help="by default, the base's"
    )


def export(args: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the unfinished folder is removed
    patch()
    from trl_gqa_adapter.exporting.export import export  # this needs torch

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(message)
            export(
                args.adapter, args.folder, tokenizer=args.tokenizer, base=args.base, below=args.below, dtype=args.dtype
            )
    except (AdapterError, OSError, SeamError) as error:
        _say(error)
        return 1
    print(f"Exported to {args.folder}.")
    return 0


def _say(message: object) -> None:
    print(f"trl_gqa_adapter: {' '.join(str(message).split())}", file=sys.stderr)
