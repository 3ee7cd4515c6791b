"""`Call.zoom()`: a replay under a trace of its own, which records operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tracemodel.capture.naming import Model
from tracemodel.log.errors import ReplayError
from tracemodel.log.log import Log
from tracemodel.log.rows import Role
from tracemodel.replay.recording import Recording
from tracemodel.replay.verifying import verified_visit
from tracemodel.replay.visiting import Visit

if TYPE_CHECKING:
    from tracemodel._trace import Trace
    from tracemodel._tracing import Tracing


def zoom(recording: Recording, row: int, trace: Callable[..., Tracing]) -> Trace:
    """`trace` is `tracemodel.trace`, which lies above this package."""
    models = _models_around(recording, row)

    def record(call: Visit) -> Trace:
        owners = [owner for model in models if (owner := model.reference()) is not None]
        tracing = trace(*owners, ops=True, memory=recording.memory, params=recording.params)
        run = tracing.start()
        try:
            call.run()
        except ReplayError:
            raise
        except Exception as error:
            tracing.stop(error)
        finally:
            tracing.stop()
        return run

    run, caveat = verified_visit(recording, row, record)
    _name_like(run, recording.log, row, models)
    was_cut_short = row in recording.log.failures and recording.log.failures[row].interrupt
    if (
        run._log.calls
        and not was_cut_short
        and _outcome(run._log, 0) != _outcome(recording.log, row)
    ):
        run._log.notify(
            "This run of the call ended otherwise than the recorded one: "
            "its weights or code have changed, or it is not deterministic."
        )
    if caveat is not None:
        run._log.notify(caveat)
    return run


def _models_around(recording: Recording, row: int) -> list[Model]:
    """The call's own model first, then the others that ran in its step. None for an operator."""
    log = recording.log
    sites = [log.calls[one].site for one in (row, *recording.rows_with(row))]
    models = [recording.modules[site][1] for site in sites if site in recording.modules]
    return list(dict.fromkeys(models)) if log.site_of(row).kind == "module" else []


def _name_like(run: Trace, original: Log, row: int, models: list[Model]) -> None:
    log, site, call = run._log, original.site_of(row), original.calls[row]
    names = {id(model.reference()): model.sites[0].model for model in models}
    assert run._recording is not None
    for model in {model for _, model in run._recording.modules.values()}:
        for one in model.sites:
            one.model = names.get(id(model.reference()), one.model)
    if site.kind == "op":
        for one in log.sites:
            one.model, one.path = site.model, site.path
    for number in range(len(log.calls)):
        log.calls.set(number, "step", call.step)
    if log.calls:
        log.calls.set(0, "ordinal", call.ordinal)


def _outcome(log: Log, row: int) -> tuple[object, ...]:
    failure, outputs = log.failures.get(row), log.values_of(row, Role.OUTPUT).values()
    return failure and failure.type, [log.values[value].fingerprint for value in outputs]
