"""Checks what is posted to the web UI's start form. Locust alone would let a POST overwrite any option."""

import logging
import re
from contextlib import nullcontext
from typing import Any

import gevent
from flask import Response, jsonify, request
from gevent.lock import Semaphore
from werkzeug.datastructures import ImmutableMultiDict, MultiDict

from envusers.core.errors import SetupError
from envusers.core.options import flag
from envusers.core.secrets import WITHHELD, as_stored, may_hold_a_secret
from envusers.core.settings import WEB_OPTIONS, Settings
from envusers.harness.cluster import check_open_master
from envusers.harness.locust_internals import (
    adjust_template_args,
    call_off_start,
    keeping_run_time,
    starting_greenlet,
    wrap_view,
)
from envusers.harness.master.coordinator import Coordinator
from envusers.transport.address import parse_address

logger = logging.getLogger("envusers")

# Locust parses the first three as numbers, so they can put nothing else into the name of its --html file.
_LOCUST_FIELDS = frozenset({"user_count", "spawn_rate", "run_time", "host", "profile", "user_classes", "shape_class"})
_USER_SETTINGS = frozenset({"user_class_name", "host", "weight", "fixed_count", "tasks"})
_BLANK = ("", "null", "undefined")
_HELP_WITHOUT_FILES = {
    "think": "lognormal:MEDIAN,P90 or exponential:MEAN",
    "reset_data": "Reset arguments as JSON. The rows of a list are cycled by episode",
    "action": "Actions as JSON, in place of generated ones. The rows of a list are cycled by turn",
}
_FIELD_LABELS = {
    **{flag(name): name.replace("_", " ").title() for name in WEB_OPTIONS},
    **dict.fromkeys(("-u", "--users"), "Number of users"),
    **dict.fromkeys(("-t", "--run-time"), "Run time"),
    **dict.fromkeys(("-H", "--host"), "Host"),
}
_OPTION = re.compile(r"(?<![\w'-])--?[a-zA-Z][a-z-]*")
_CHOICES = {
    name: keywords["metavar"].split("|")
    for name, keywords in Settings.arguments()
    if "|" in keywords.get("metavar", "")
}


def guard_start_form(web_ui: Any, coordinator: Coordinator) -> None:
    web_ui.app.extensions[__name__] = _StartForm(web_ui, coordinator)


def last_refusal(web_ui: Any) -> str | None:
    """Return why the last start or edit was refused, or None if it was accepted."""
    form: _StartForm = web_ui.app.extensions[__name__]
    return form.refusal


class _StartForm:
    """Shows our options in the form, and refuses any option that the form does not have."""

    def __init__(self, web_ui: Any, coordinator: Coordinator) -> None:
        self.refusal: str | None = None
        self._web_ui = web_ui
        self._coordinator = coordinator
        self._one_at_a_time = Semaphore()
        self._from_command_line = dict(coordinator.options)
        # This keeps the options in the order of their declaration. Flask would sort them by name.
        web_ui.app.jinja_env.policies["json.dumps_kwargs"] = {"sort_keys": False}
        adjust_template_args(web_ui, self._fill_in)
        web_ui.update_template_args()
        wrap_view(web_ui, "swarm", self._on_swarm)
        wrap_view(web_ui, "update_user", _on_user_settings)

    def _fill_in(self, arguments: dict[str, Any]) -> None:
        arguments["missing_host_warning"] = False
        for name in WEB_OPTIONS & arguments["extra_options"].keys():
            field, value = arguments["extra_options"][name], self._coordinator.options[name]
            if isinstance(value, list):
                value = ",".join(value)
            field["default_value"] = "" if value is None else WITHHELD if self._is_private(name, value) else value
            field["help_text"] = _HELP_WITHOUT_FILES.get(name) or field["help_text"].removesuffix(".")
            if name in _CHOICES:
                field["choices"] = [""] * (Settings.model_fields[name].default is None) + _CHOICES[name]

    def _is_private(self, name: str, value: object) -> bool:
        """The form shows no inline data from the command line, and no secret that was typed into it."""
        is_data = as_stored(value) != value
        return is_data and (value == self._from_command_line[name] or may_hold_a_secret(str(value)))

    def _on_swarm(self, swarm: Any) -> Response:
        coordinator, environment = self._coordinator, self._coordinator.environment
        with self._one_at_a_time:
            options, host, queries = dict(coordinator.options), environment.host, dict(coordinator.queries)
            try:
                response = self._start(swarm)
            except SetupError as error:
                coordinator.options.update(options)
                environment.host, coordinator.queries = host, queries
                self.refusal = _in_the_forms_words(str(error))
                return jsonify({"success": False, "message": self.refusal, "host": host})
            self.refusal = None
            return response

    def _start(self, swarm: Any) -> Response:
        """Run Locust's own handler, and wait for the outcome of the start that it sets off. Raises SetupError."""
        coordinator, environment = self._coordinator, self._coordinator.environment
        try:
            self._take_form()
        except SetupError as error:
            # The Edit dialog closes whatever the answer, but an error in the log marks the Logs tab.
            logger.error("envusers: the start was refused: %s", error)
            raise
        editing, outcome = coordinator.run is not None, coordinator.start_outcome
        try:
            # Locust cancels the run time at every edit, although its Edit dialog has no field for it.
            with keeping_run_time(self._web_ui) if editing and not request.form.get("run_time") else nullcontext():
                response: Response = swarm()
        except (KeyError, ValueError) as error:
            raise SetupError(f"Locust cannot take the form: {error}") from None
        if not response.json or not response.json["success"]:
            raise SetupError((response.json or {}).get("message", "Locust refused the start"))
        if editing and environment.shape_class is not None:
            return response
        # If Stop is pressed now, the greenlet is killed and never sets the outcome.
        gevent.wait([outcome, starting_greenlet(self._web_ui)], count=1)
        if refusal := outcome.value if outcome.ready() else "the run was stopped before it had started":
            if not editing:
                call_off_start(self._web_ui)
            raise SetupError(refusal)
        return response

    def _take_form(self) -> None:
        """Apply our options, and leave in the request only what Locust may apply. Raises SetupError."""
        coordinator, options = self._coordinator, self._coordinator.options
        ours, theirs = self._sort_fields()
        users = theirs.get("user_count", "").strip()
        if users.isdecimal() and len(users) < 10 and (refusal := coordinator.refusal(int(users))):
            raise SetupError(refusal)
        if host := theirs.get("host"):
            parse_address(host)
            theirs["host"] = coordinator.hide_query(host.strip())
        settings = Settings.from_options({**options, **ours})
        if coordinator.run is not None:
            changed = [
                name for name in ours if getattr(settings, name) != getattr(coordinator.run.setup.settings, name)
            ]
            if host and theirs["host"] != coordinator.environment.host:
                changed.append("host")
            if changed:
                raise SetupError(
                    f"only the user count can change during a run: stop it to change {', '.join(map(flag, changed))}"
                )
        elif not theirs.get("run_time"):
            options["run_time"] = None
        for name, text in ours.items():
            value = getattr(settings, name)
            options[name] = value if isinstance(value, bool | list) else text
        check_open_master(coordinator.runner, options, coordinator.queries)
        request.form = ImmutableMultiDict(theirs)

    def _sort_fields(self) -> tuple[dict[str, str | None], MultiDict[str, str]]:
        """Split the posted values into those of our options and those that Locust applies. Raises SetupError."""
        allowed = _LOCUST_FIELDS | self._web_ui.template_args["extra_options"].keys()
        ours: dict[str, str | None] = {}
        theirs: MultiDict[str, str] = MultiDict()
        for posted_name, values in request.form.lists():
            name = posted_name if posted_name in allowed else _as_option_name(posted_name)
            values = ["" if value.strip() in _BLANK else value for value in values]
            if name in WEB_OPTIONS:
                if values != [WITHHELD]:
                    ours[name] = (",".join(values) if name == "threshold" else values[0]) or None
            elif name in _LOCUST_FIELDS:
                theirs.setlist(name, values)
            elif name not in allowed and name in self._coordinator.options:
                raise SetupError(f"{flag(name)} can be given only on the command line")
            else:
                theirs.setlist(posted_name, request.form.getlist(posted_name))
        return ours, theirs


def _in_the_forms_words(message: str) -> str:
    """Replace each option that has a field in the form, such as --think-max, by the field's label."""
    return _OPTION.sub(lambda found: f'"{label}"' if (label := _FIELD_LABELS.get(found[0])) else found[0], message)


def _as_option_name(field: str) -> str:
    """Convert `thinkMax`, `think-max` or `--think-max` to `think_max`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", field.lstrip("-")).lower()


def _on_user_settings(update_user: Any) -> Any:
    """Locust's `/user` sets any attribute of a user class, and ours include file names and server arguments."""
    settings = request.get_json(force=True, silent=True)
    if not isinstance(settings, dict) or settings.keys() - _USER_SETTINGS:
        return {"success": False, "message": "only host, weight, fixed_count and tasks can be set here"}, 400
    if "?" in str(settings.get("host")):
        return {"success": False, "message": "a host with a query belongs in the start form, which hides it"}, 400
    return update_user()
