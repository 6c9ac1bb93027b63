"""The `twin` command. Commands import the library inside their bodies, to start quickly."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable

import typer

from twin.cli.commands import cohort, patient, store, training
from twin.core.errors import InputError, TwinError

app = typer.Typer(
    help="A digital twin for post-treatment glioma. Research software, not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": training.run_demo_command,
    "ingest": patient.run_ingest_command,
    "forecast": patient.run_forecast_command,
    "treat": patient.run_treat_command,
    "rebuild": store.run_rebuild_command,
    "pin": store.run_pin_command,
    "show": patient.run_show_command,
    "report": patient.run_report_command,
    "export": patient.run_export_command,
    "list": store.run_list_command,
    "verify": store.run_verify_command,
    "remove": store.run_remove_command,
    "import": cohort.run_import_command,
    "replay": cohort.run_replay_command,
    "tune": cohort.run_tune_command,
    "calibrate": cohort.run_calibrate_command,
    "evaluate": cohort.run_evaluate_command,
    "simulate": training.run_simulate_command,
    "train": training.run_train_command,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)

# The extra that provides each optional dependency, for the error message.
_EXTRA_BY_MODULE = {
    **dict.fromkeys(("h5py", "lightning"), "train"),
    **dict.fromkeys(("dcm2niix", "pydicom"), "dicom"),
    "highdicom": "dicom-seg",
    "h5netcdf": "netcdf",
}


def main() -> None:
    """Run the CLI. Exit 2 on `InputError` or a missing extra, and 1 on any other `TwinError`."""
    # Whole-brain tensors are allocated once each; small pages cost a third of the run time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Importing torch makes a million long-lived objects. Scanning them in every garbage collection,
    # and once more at exit, would take a fifth of an ingest.
    gc.set_threshold(100_000)
    atexit.register(_skip_final_garbage_collection)
    _install_termination_handlers()
    try:
        app()
    except KeyboardInterrupt:  # Typer catches it only once its commands are built
        sys.exit(128 + signal.SIGINT)
    except TwinError as error:
        _exit_with_error(str(error), 2 if isinstance(error, InputError) else 1)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if (extra := _EXTRA_BY_MODULE.get(package)) is None:
            raise
        _exit_with_error(f"This needs {package}. In the checkout, run: pip install '.[{extra}]'", 2)


def _skip_final_garbage_collection() -> None:
    # triton, which training imports, reports each of its uncollected objects as a leak on stderr.
    if "triton" not in sys.modules:
        gc.freeze()


def _install_termination_handlers() -> None:
    """Raise SystemExit on termination signals, so that temporary copies of scans are deleted."""
    for name in ("SIGTERM", "SIGHUP", "SIGBREAK"):  # SIGHUP is POSIX-only, SIGBREAK Windows-only
        signal_number = getattr(signal, name, None)
        if signal_number and signal.getsignal(signal_number) != signal.SIG_IGN:  # as under nohup
            signal.signal(signal_number, lambda number, _: sys.exit(128 + number))


def _exit_with_error(message: str, exit_status: int) -> None:
    from twin.cli.console import sanitize_text

    print(f"Error: {sanitize_text(message)}", file=sys.stderr)
    sys.exit(exit_status)
