"""A NeMo Gym server keeps closed sessions only if its answers show that every time."""

import itertools
import random
from collections import Counter

import pytest
from protocols.scripted_http import scripted, target_for

from envusers.protocols.nemo_gym import NemoGymClient
from envusers.studies.soak.closed_sessions import find_kept_state


@pytest.mark.parametrize("frees_on", ["/verify", "never"])
def test_only_a_server_that_frees_nothing_is_found_to_keep_sessions(frees_on):
    counts, names, coin = Counter(), itertools.count(), random.Random(0)

    def answer(request):
        cookie = request.headers["Cookie"] or f"session={next(names)}"
        counts[cookie] += request.path == "/add"
        bodies = {
            "/openapi.json": {
                "paths": {"/close_session": {}, **{f"/{n}": {"post": {}} for n in ("add", "flip", "me")}}
            },
            "/add": counts[cookie],
            "/flip": coin.random() < 0.5,
            "/me": cookie,
        }
        if request.path == frees_on:
            del counts[cookie]
        return 200, bodies.get(request.path, {"reward": 0}), {"Set-Cookie": cookie}

    with scripted(answer) as server:
        target = target_for(server.url)
        target.facts = NemoGymClient.inspect(target)
        task = {"responses_create_params": {"tools": [{"name": name} for name in ("add", "flip", "me")]}}
        kept = find_kept_state(NemoGymClient, target, task, ())
    assert (kept and kept.tool) == ("add" if frees_on == "never" else None)
