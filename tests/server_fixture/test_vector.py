from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from servers import wait_for


@pytest.fixture
def step(http):
    def step(server, *env_ids, action="BLOCK"):
        return http(server, "/step", {"actions": [{"env_id": env_id, "action_type": action} for env_id in env_ids]})

    return step


def test_batches_are_validated_whole_and_answered_in_order(start, http, step):
    server = start("--env vector --num-envs 3 --episode-steps 2")
    assert len(http(server, "/reset", {}).json["observations"]) == 3
    reset = http(server, "/reset", {"items": [{"env_id": 2, "task_name": "mail"}]}).json["observations"]
    assert [seen["task_id"] for seen in reset] == ["mail-2"]
    refused = [step(server, 0, 3), step(server, 0, 0), step(server), step(server, 0, action="PANIC")]
    assert [reply.status for reply in refused] == [400, 422, 422, 422]

    for step_id, done in [(1, False), (2, True), (1, False)]:
        results = step(server, 2, 0).json["results"]
        seen = [(result["env_id"], result["observation"]["step_id"], result["done"]) for result in results]
        assert seen == [(2, step_id, done), (0, step_id, done)]
    assert any(step(server, 1, action="ALLOW").json["results"][0]["reward"]["force_done"] for _ in range(100))
    stats = server.stats()
    assert (stats["served"]["reset"], stats["env_resets"], stats["reset_all"]) == (2, 4, 1)
    assert stats["env_steps"] == stats["served"]["step"] + 3


def test_the_pool_grows_shrinks_and_empties_and_envs_are_seeded_by_id(start, http, step):
    server = start("--env vector")
    process = psutil.Process(server.process.pid)
    first, second = (result["observation"] for result in step(server, 0, 1).json["results"])
    assert first["embedding_vector"] != second["embedding_vector"]
    for count in (5, 1, 0, 1):
        assert http(server, "/envs", {"count": count}, "PUT").json == http(server, "/envs").json == {"count": count}
        assert len(process.children()) == len(http(server, "/healthz").json["queue_depths"]) == count
    assert "the pool has 1 envs" in step(server, 1).json["detail"]
    assert step(server, 0).json["results"][0]["observation"] == first
    assert http(server, "/envs", {"count": 513}, "PUT").status == 422

    (child,) = process.children()
    server.process.terminate()
    server.process.wait(10)
    assert not child.is_running()


def test_dead_busy_and_stuck_envs(start, http, step):
    server = start("--env vector --batch-timeout 1")
    dead, stuck = (psutil.Process(item["pid"]) for item in http(server, "/metrics").json["items"])
    dead.kill()
    wait_for(lambda: http(server, "/readyz").json["status"] == "degraded")
    failure = step(server, 0, 1)
    assert failure.status == 500
    assert "replaced envs [0]" in failure.json["detail"]
    assert http(server, "/readyz").json["status"] == "ready"

    with ThreadPoolExecutor() as threads:

        def step_while_stuck():
            stuck.suspend()
            pending = threads.submit(step, server, 1)
            wait_for(lambda: http(server, "/healthz").json["queue_depths"]["1"])
            return pending

        pending = step_while_stuck()
        assert step(server, 0, 1).status == http(server, "/envs", {"count": 1}, "PUT").status == 409
        stuck.resume()
        assert pending.result().status == 200
        assert "timed out after 1 s; replaced envs [1]" in step_while_stuck().result().json["detail"]
    assert step(server, 0, 1).status == 200
