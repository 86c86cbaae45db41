import sys

SCRIPT = """
    import locust

    from envusers.harness.worker.outbox import Outbox, packed, unpacked

    messages = []
    outbox = Outbox(lambda events: messages.append(packed(events)), workers=64)
    events = [["end", index, "ok", {"scenario": "shop" * 50}] for index in range(2010)]
    for event in events:
        outbox.post(*event)
    outbox.close()
    assert [len(unpacked(message)) for message in messages] == [1000, 1000, 10]
    assert [event for message in messages for event in unpacked(message)] == events
    assert len(messages[0]) < 100 * 1000
"""


def test_many_events_arrive_whole_and_in_order(cli):
    assert cli.spawn(sys.executable, cli.write("outbox.py", SCRIPT)).wait().code == 0
