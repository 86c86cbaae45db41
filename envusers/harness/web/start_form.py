"""Checks what is posted to the web UI's start form. Locust alone would let a POST overwrite any option."""

import logging
import re
from contextlib import nullcontext
from typing import Any

import gevent
from flask import Response, jsonify, request
from gevent.lock import Semaphore
from werkzeug.datastructures import ImmutableMultiDict, MultiDict
from werkzeug.exceptions import RequestEntityTooLarge

from envusers.core.errors import SetupError
from envusers.core.options import flag
from envusers.core.secrets import WITHHELD, as_stored, may_hold_a_secret
from envusers.core.settings import WEB_OPTIONS, Settings
from envusers.core.text import one_line, size
from envusers.harness.cluster import check_open_master
from envusers.harness.locust_internals import (
    adjust_template_args,
    call_off_start,
    keeping_run_time,
    starting_greenlet,
    wrap_view,
)
from envusers.harness.master.coordinator import Coordinator
from envusers.harness.protocol_choice import CHOSEN, choices, detect_protocol, loaded_protocol, use_protocol
from envusers.harness.web.form_words import HELP, in_the_forms_words
from envusers.harness.web.uploads import MOST_BYTES, with_uploads
from envusers.protocols.descriptor import Protocol
from envusers.transport.address import parse_address

logger = logging.getLogger("envusers")

# Locust parses the first three as numbers, so they can put nothing else into the name of its --html file.
_LOCUST_FIELDS = frozenset({"user_count", "spawn_rate", "run_time", "host", "profile", "user_classes", "shape_class"})
_USER_SETTINGS = frozenset({"user_class_name", "host", "weight", "fixed_count", "tasks"})
_BLANK = ("", "null", "undefined")
_DETECT = "detect"
_CHOICES = {
    name: keywords["metavar"].split("|")
    for name, keywords in Settings.arguments()
    if "|" in keywords.get("metavar", "")
}


class StartForm:
    """Shows our options in the form, and refuses any option that the form does not have."""

    def __init__(self, web_ui: Any, coordinator: Coordinator) -> None:
        assert coordinator.files is not None
        self._web_ui = web_ui
        self._coordinator = coordinator
        self._one_at_a_time = Semaphore()
        self._given, self._given_files = dict(coordinator.options), coordinator.files
        """The options of the command line, and their files."""
        self._fields = {name: coordinator.options[name] for name in WEB_OPTIONS} | {"protocol": _DETECT}
        """What our fields held at the last start. An upload takes the place of one only for its own run."""
        self._loaded = None if web_ui.userclass_picker_is_active else loaded_protocol(coordinator.environment)
        self._notes: list[str] = []
        """What the run that is being started should say about its start."""
        web_ui.app.config["MAX_CONTENT_LENGTH"] = MOST_BYTES
        # This keeps the options in the order of their declaration. Flask would sort them by name.
        web_ui.app.jinja_env.policies["json.dumps_kwargs"] = {"sort_keys": False}
        adjust_template_args(web_ui, self._fill_in)
        web_ui.update_template_args()
        wrap_view(web_ui, "swarm", self._on_swarm)
        wrap_view(web_ui, "update_user", _on_user_settings)

    def _fill_in(self, arguments: dict[str, Any]) -> None:
        arguments["missing_host_warning"] = False
        # Locust would offer a host that has been cleared, because it has written that one into the user classes.
        if self._coordinator.results is not None:
            arguments["host"] = self._coordinator.environment.host or ""
        fields = arguments["extra_options"]
        for name in WEB_OPTIONS & fields.keys():
            field, value = fields[name], self._fields[name]
            if isinstance(value, list):
                value = ",".join(value)
            field["default_value"] = "" if value is None else WITHHELD if self._is_private(name, value) else value
            field["help_text"] = HELP.get(name) or field["help_text"].removesuffix(".")
            if name in _CHOICES:
                field["choices"] = [""] * (Settings.model_fields[name].default is None) + _CHOICES[name]
        if self._loaded:
            choice = {"default_value": self._fields["protocol"], "choices": [_DETECT, *choices()], "help_text": ""}
            arguments["extra_options"] = {"protocol": choice, **fields}

    def _is_private(self, name: str, value: object) -> bool:
        """The form shows no inline data from the command line, and no secret that was typed into it."""
        return as_stored(value) != value and (value == self._given[name] or may_hold_a_secret(str(value)))

    def _on_swarm(self, swarm: Any) -> Response:
        coordinator, environment = self._coordinator, self._coordinator.environment
        with self._one_at_a_time:
            options, queries = dict(coordinator.options), dict(coordinator.queries)
            self._notes = []
            before = environment.host, coordinator.files, self._fields
            try:
                return self._start(swarm)
            except SetupError as error:
                coordinator.options.update(options)
                coordinator.queries = queries
                environment.host, coordinator.files, self._fields = before
                return jsonify({"success": False, "message": in_the_forms_words(str(error)), "host": environment.host})

    def _start(self, swarm: Any) -> Response:
        """Run Locust's own handler, and wait for the outcome of the start that it sets off. Raises SetupError."""
        coordinator, environment = self._coordinator, self._coordinator.environment
        try:
            self._take_form()
        except RequestEntityTooLarge:
            raise SetupError(f"the form takes at most {size(MOST_BYTES)}: name the file on the command line") from None
        except SetupError as error:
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
        if coordinator.results is not None:
            coordinator.results.measured.notes[:0] = self._notes
        return response

    def _take_form(self) -> None:
        """Apply our options, and leave in the request only what Locust may apply. Raises SetupError."""
        coordinator = self._coordinator
        ours, theirs = self._sort_fields()
        self._check_that_the_page_is_current()
        if (users := _number_of_users(theirs)) is not None and (refusal := coordinator.refusal(users)):
            raise SetupError(refusal)
        if host := theirs.get("host"):
            parse_address(host)
            theirs["host"] = coordinator.hide_query(host.strip())
        if coordinator.run is not None:
            self._refuse_changes(ours, theirs)
        elif users == 0 and coordinator.environment.shape_class is None:
            raise SetupError("--users must be at least 1")
        else:
            self._prepare_run(ours, theirs)
        request.form = ImmutableMultiDict(theirs)

    def _check_that_the_page_is_current(self) -> None:
        """Our script adds `run`: blank for Start, and the run's name for Edit. Another tab may have acted meanwhile."""
        run, meant = self._coordinator.run, request.args.get("run")
        if meant is None or meant == (run.results.directory.path.name if run else ""):
            return
        if run is None:
            raise SetupError("that run has ended: press New to start another")
        raise SetupError("another page has started a run, which is still under way: reload this page to see it")

    def _refuse_changes(self, ours: dict[str, str | None], theirs: MultiDict[str, str]) -> None:
        before, after = (Settings.from_options(self._given | self._fields | each) for each in ({}, ours))
        changed = [name for name in ours if name != "protocol" and getattr(before, name) != getattr(after, name)]
        changed += [name for name, upload in request.files.items() if upload]
        if theirs.get("host") and theirs["host"] != self._coordinator.environment.host:
            changed.append("host")
        names = [*map(flag, changed), *['"Protocol"'] * (ours.get("protocol") not in (None, self._fields["protocol"]))]
        if names:
            raise SetupError(f"only --users can change during a run: stop it to change {', '.join(names)}")

    def _prepare_run(self, ours: dict[str, str | None], theirs: MultiDict[str, str]) -> None:
        coordinator, options = self._coordinator, self._coordinator.options
        uploads = {name: upload for name, upload in request.files.items() if upload}
        fields = self._fields | ours
        # This is a stand-in for the uploads' names, so that options which need them pass the check.
        settings = Settings.from_options(self._given | fields | dict.fromkeys(uploads.keys() & {"replay"}, "upload"))
        for name in WEB_OPTIONS & ours.keys():
            if isinstance(value := getattr(settings, name), bool | list):
                fields[name] = value
        self._fields, coordinator.files = fields, with_uploads(self._given_files, settings, uploads)
        options.update({name: fields[name] for name in WEB_OPTIONS}, replay=self._given["replay"])
        options.update({name: getattr(coordinator.files.named_by, name) for name in uploads})
        if not theirs.get("run_time"):
            options["run_time"] = None
        check_open_master(coordinator.runner, options, coordinator.queries)
        if self._loaded:
            options[CHOSEN] = self._protocol(self._loaded, settings, theirs.get("host", coordinator.environment.host))
            use_protocol(coordinator.environment, options[CHOSEN])

    def _protocol(self, loaded: Protocol, settings: Settings, host: str | None) -> str:
        """Return the key of the protocol for the next run. Raises SetupError."""
        if (key := self._fields["protocol"] or _DETECT) != _DETECT:
            if key not in choices():
                raise SetupError(f'"Protocol" {one_line(key, 40)!r} is none of {", ".join(choices())}')
            return str(key)
        if not (host or settings.hosts):
            return loaded.key
        url = host and host + self._coordinator.queries.get(host, "")
        # The form sends back every field, and a --connect-timeout that was given would be the deadline of detection.
        given = Settings(**settings.model_dump(exclude_defaults=True))
        if found := detect_protocol(url, given, self._given_files.ca_pem, loaded):
            return found.key
        self._notes.append(f'No protocol was detected, so the run tries {loaded.title}. "Protocol" chooses another.')
        return loaded.key

    def _sort_fields(self) -> tuple[dict[str, str | None], MultiDict[str, str]]:
        """Split the posted values into those of our options and those that Locust applies. Raises SetupError."""
        allowed = _LOCUST_FIELDS | self._web_ui.template_args["extra_options"].keys()
        ours: dict[str, str | None] = {}
        theirs: MultiDict[str, str] = MultiDict()
        for posted_name, values in request.form.lists():
            name = posted_name if posted_name in allowed else _as_option_name(posted_name)
            values = ["" if value.strip() in _BLANK else value for value in values]
            if name in WEB_OPTIONS or (name == "protocol" and self._loaded):
                if values != [WITHHELD]:
                    ours[name] = (",".join(values) if name == "threshold" else values[0]) or None
            elif name in _LOCUST_FIELDS:
                theirs.setlist(name, values)
            elif name == "replay":
                raise SetupError("--replay takes an uploaded file: a path can be given only on the command line")
            elif name not in allowed and name in self._coordinator.options:
                raise SetupError(f"{flag(name)} can be given only on the command line")
            else:
                theirs.setlist(posted_name, request.form.getlist(posted_name))
        return ours, theirs


def _number_of_users(form: MultiDict[str, str]) -> int | None:
    """Return None for a value that Locust will refuse."""
    text = form.get("user_count", "").strip()
    return int(text) if text.isdecimal() and len(text) < 10 else None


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
