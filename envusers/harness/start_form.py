"""Guards the web UI's start form. Locust's `/swarm` would let a POST overwrite any option, unchecked."""

from typing import Any

from flask import Response, jsonify, request

from envusers.core.errors import SetupError
from envusers.core.options import WEB_OPTIONS
from envusers.core.settings import Settings, flag
from envusers.harness.coordinator import Coordinator
from envusers.harness.locust_internals import adjust_template_args
from envusers.harness.setup import options_with_secrets
from envusers.protocols.address import parse_address

_LOCUST_FIELDS = frozenset({"user_count", "spawn_rate", "host", "run_time", "profile", "user_classes", "shape_class"})
_BLANK = ("null", "undefined")


def guard_start_form(web_ui: Any, coordinator: Coordinator) -> None:
    assert coordinator.files is not None
    hidden = options_with_secrets(coordinator.files.named_by, coordinator.files.inputs)

    def adjust(arguments: dict[str, Any]) -> None:
        arguments["missing_host_warning"] = False
        for name, option in list(arguments["extra_options"].items()):
            if name in hidden:
                del arguments["extra_options"][name]
            elif name in WEB_OPTIONS and not isinstance(value := coordinator.options[name], bool):
                option["default_value"] = ",".join(value) if isinstance(value, list) else value or ""

    adjust_template_args(web_ui, adjust)
    web_ui.update_template_args()
    endpoint = next(name for name in web_ui.app.view_functions if name.rpartition(".")[2] == "swarm")
    swarm = web_ui.app.view_functions[endpoint]

    def guarded() -> Any:
        return _start(swarm, coordinator, set(web_ui.template_args["extra_options"]))

    web_ui.app.view_functions[endpoint] = web_ui.auth_required_if_enabled(guarded)


def _start(swarm: Any, coordinator: Coordinator, in_form: set[str]) -> Any:
    """Run Locust's own handler, and answer with the outcome of the start that it sets off."""
    options, environment = coordinator.options, coordinator.environment
    if refusal := _refusal(coordinator, in_form):
        return _refuse(refusal, environment.host)
    before, host, outcome = dict(options), environment.host, coordinator.start_outcome
    if not request.form.get("run_time") and coordinator.run is None:
        options["run_time"] = None
    response: Response = swarm()
    for name in in_form & WEB_OPTIONS:
        if options[name] in _BLANK:
            options[name] = None
    if not (response.get_json(silent=True) or {}).get("success"):
        return response
    if environment.shape_class is None and (refusal := outcome.get()):
        options.update(before)
        environment.host = host
        return _refuse(refusal, host)
    return response


def _refusal(coordinator: Coordinator, in_form: set[str]) -> str | None:
    form = request.form
    if locked := [name for name in form if name in coordinator.options and name not in in_form | _LOCUST_FIELDS]:
        return f"{flag(locked[0])} can be given only on the command line"
    try:
        if host := form.get("host", "").strip():
            parse_address(host)
        posted = {name: form[name] for name in in_form & WEB_OPTIONS if form.get(name, _BLANK[0]) not in _BLANK}
        Settings.from_options({**coordinator.options, **posted})
    except SetupError as error:
        return str(error)
    users = form.get("user_count", "")
    return coordinator.refusal(int(users)) if users.isdecimal() else None


def _refuse(reason: str, host: str | None) -> Response:
    return jsonify({"success": False, "message": reason, "host": host})
