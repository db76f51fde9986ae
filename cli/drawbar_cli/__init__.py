"""The `drawbar` command, also installed as `kubectl-drawbar`."""

import sys

_EXTRA_OF_MODULE = {
    **dict.fromkeys(["click", "rich", "pydantic", "yaml", "kubernetes", "pynvml"], "cli"),
    **dict.fromkeys(["torch", "numpy", "xxhash", "safetensors"], "runtime"),
    **dict.fromkeys(["transformers", "pyarrow"], "train"),
}


def main() -> None:
    try:
        from drawbar_cli.app import app

        app()
    except ModuleNotFoundError as error:
        extra = _EXTRA_OF_MODULE.get((error.name or "").partition(".")[0])
        if extra is None:
            raise
        print(f"Error: {error.name} is missing: install drawbar with its [{extra}] extra.", file=sys.stderr)
        sys.exit(2)
