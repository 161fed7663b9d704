"""The commands, and how each kind of failure ends."""

import ast
import gc
import os
import re
import shlex
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, NoReturn

import typer

from brittle.cli.attack import attack
from brittle.cli.audit import audit
from brittle.cli.certify import certify
from brittle.cli.corruptions import corruptions
from brittle.cli.demo import demo
from brittle.cli.detect import detect
from brittle.cli.pages import compare, report
from brittle.cli.rl import rl
from brittle.cli.study import study
from brittle.cli.terminal import (
    ExitStatus,
    configure_standard_streams,
    is_main_process,
    is_under_torchrun,
    print_error,
)
from brittle.cli.train import train
from brittle.core.errors import InputError, TimeLimitError
from brittle.core.files import hide_absolute_path

# Python parameters whose command-line parameter has another name.
COMMAND_LINE_NAMES = {
    "surrogates": "surrogate",
    "defences": "defence",
    "attacks": "attack",
    "options": "settings",
}
FULL_COLLECTION_THRESHOLD = 100

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"max_content_width": 100})
for command in (demo, audit, attack, corruptions, certify, detect, train, study, report, compare):
    app.command(short_help=(command.__doc__ or "").partition("\n")[0])(command)
app.add_typer(rl, name="rl")


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"brittle {version('brittle')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find out how robust an image classifier really is.

    Exit status: 0 done, 1 a gate failed, 2 bad input, 3 the result is not reliable.
    """


def run(arguments: Sequence[str]) -> int:
    """Run a command line and return its exit status."""
    command = typer.main.get_command(app)
    try:
        status = command.main(
            arguments or ["--help"],
            "brittle",
            standalone_mode=False,
            obj=shlex.join(["brittle", *map(hide_absolute_path, arguments)]),
        )
    except (InputError, TimeLimitError) as error:
        print_error(_replace_parameter_names(str(error), command, arguments))
        return ExitStatus.BAD_INPUT if isinstance(error, InputError) else ExitStatus.NOT_RELIABLE
    except typer.TyperException as error:
        print_error(f"{error.format_message().rstrip('.')}. See --help.")
        return ExitStatus.BAD_INPUT
    except ConnectionError as error:
        print_error(str(error))
        return ExitStatus.CRASHED
    except Exception:
        traceback.print_exc()
        return ExitStatus.CRASHED
    if status == ExitStatus.INTERRUPTED and is_main_process():
        print_error("Interrupted. The same command resumes from the work that was saved.")
    return status or ExitStatus.DONE


def _replace_parameter_names(message: str, root: Any, arguments: Sequence[str]) -> str:
    """`eps` becomes --eps, `trust=True` becomes --trust, and `method='crown'` becomes --method crown."""
    command = root
    for argument in arguments:
        command = getattr(command, "commands", {}).get(argument, command)
    # `compare` explains how its audits differ, in terms of their options.
    command = root.commands["audit"] if command.name == "compare" else command
    parameters = {
        option.lstrip("-").replace("-", "_"): each for each in command.params for option in each.opts
    }
    parameters |= {each.name: each for each in command.params}
    # `audit --certify` refers to the methods of `certify`.
    parameters.setdefault(
        "method", next(each for each in root.commands["certify"].params if each.name == "method")
    )

    def format_flag(match: re.Match[str]) -> str:
        name, _, value = match[1].partition("=")
        parameter = parameters.get(name) or parameters.get(COMMAND_LINE_NAMES.get(name, ""))
        if parameter is None:
            # Such as an option of an attack, which is given with --set.
            return match[1]
        if parameter.param_type_name == "argument":
            return name.upper()
        flag, value = max(parameter.opts, key=len), value.strip("'\"")
        if value.startswith("["):
            with suppress(ValueError, SyntaxError):
                value = shlex.quote(",".join(map(str, ast.literal_eval(value))))
        if parameter.is_flag:
            return parameter.secondary_opts[0] if value == "False" and parameter.secondary_opts else flag
        return f"{flag} {value}".rstrip()

    return re.sub(r"`([a-z_]\w*(?:=[^`]*)?)`", format_flag, message)


def main() -> NoReturn:
    configure_standard_streams()
    # Full collections during PyTorch's import and at exit would take a fifth of a short command's time.
    gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_THRESHOLD)
    status = int(run(sys.argv[1:]))
    gc.freeze()
    if status and is_under_torchrun():
        # A thread may still be waiting in gloo, which would turn an ordinary exit into an abort.
        os._exit(status)
    sys.exit(status)
