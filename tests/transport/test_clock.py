"""The call's clock and the timed socket, with a fake socket, a fake event loop and fake clocks."""

import contextlib
import math
import socket
import struct
from types import SimpleNamespace

import gevent
import pytest
from gevent import GreenletExit

from envusers.core.errors import EnvFailure
from envusers.core.settings import Settings
from envusers.transport import clock as clock_module
from envusers.transport import kernel, pings, timed_socket
from envusers.transport.address import parse_address
from envusers.transport.clock import STOP_GRACE_S, Aborted, CallClock, Expired, Woken
from envusers.transport.target import Target
from envusers.transport.timed_socket import READ_SIZE, TimedSocket


class World:
    """This stands for the clocks, the event loop, the socket and the kernel. Time passes only while a user waits."""

    def __init__(self):
        self.now, self.wall_offset_s = 100.0, 1e6
        self.busy_until = 0.0
        """Other users keep the event loop busy until this time."""
        self.packets, self.sent, self.alarms, self.on_wait = [], [], [], []
        self.alarm = None
        self.filled, self.out_of_order, self.data_at = 0.0, 0, 0.0
        self.loop = self

    def arrive(self, after_s, data=b"reply", stamped_s=None):
        self.packets.append((self.now + after_s, self.now + (after_s if stamped_s is None else stamped_s), data))

    def time_ns(self):
        return round((self.now + self.wall_offset_s) * 1e9)

    def switch(self):
        if self.on_wait:
            return self.on_wait.pop()()
        wake_at = min(self.packets[0][0] if self.packets else math.inf, self.alarm[0] if self.alarm else math.inf)
        assert wake_at < math.inf, "nothing would ever wake this user"
        self.now = max(self.now, wake_at, self.busy_until)
        if self.alarm and self.alarm[0] <= self.now:
            (_, ring), self.alarm = self.alarm, None
            ring()

    def timer(self, after_s):
        self.alarms.append(after_s)
        return SimpleNamespace(
            start=lambda ring: setattr(self, "alarm", (self.now + after_s + 1e-9, ring)), stop=ignore, close=ignore
        )

    def io(self, *_):
        return SimpleNamespace(start=ignore, stop=ignore, close=ignore)

    def send(self, data):
        self.sent.append((self.now, data))
        return len(data)

    def recv(self, *_):
        if not self.packets or self.packets[0][0] > self.now:
            raise BlockingIOError
        return self.packets[0][2]

    def recvmsg(self, *_):
        data = self.recv()
        self.data_at, stamp, _ = self.packets.pop(0)
        timespec = struct.pack("ll", *divmod(round((stamp + 1e6) * 1e9), 10**9))
        return data, [(socket.SOL_SOCKET, 35, timespec)] if stamp > 0 else [], 0, None


def ignore(*_):
    return 0


@pytest.fixture
def world(monkeypatch):
    world = World()
    world.setblocking = world.setsockopt = world.connect_ex = world.fileno = ignore
    for module in (clock_module, timed_socket, pings):
        monkeypatch.setattr(module, "perf_counter", lambda: world.now)
    for module in (clock_module, timed_socket):
        monkeypatch.setattr(module, "time_ns", world.time_ns)
        monkeypatch.setattr(module, "get_hub", lambda: world)
    monkeypatch.setattr(clock_module, "getcurrent", lambda: SimpleNamespace(switch=ignore))
    monkeypatch.setattr(timed_socket, "_socket", SimpleNamespace(socket=lambda family: world))
    monkeypatch.setattr(kernel, "HAS_TIMESTAMPS", True)
    monkeypatch.setattr(kernel, "connect_time_s", lambda *_: 0.003)
    monkeypatch.setattr(kernel, "receive_buffer_use", lambda *_: (0, world.filled, world.filled))
    monkeypatch.setattr(kernel, "out_of_order_count", lambda _: world.out_of_order)
    monkeypatch.setattr(kernel, "least_ns_since_data", lambda _: round((world.now - world.data_at) * 1e9))
    world.clock = CallClock()
    world.socket = TimedSocket(Target(parse_address("127.0.0.1:1"), Settings()), world.clock)
    return world


def call(world, *, timeout_s=10, busy_s=0, reads=1):
    """Send a request, and return its latency and the generator's delay in milliseconds."""
    world.clock.begin(timeout_s, in_call=True)
    world.busy_until = world.now + busy_s
    world.socket.send(b"request")
    for _ in range(reads):
        world.socket.recv()
    return pytest.approx(world.clock.end(), abs=0.01)


def test_time_that_a_reply_lay_unread_is_delay_and_not_latency(world):
    world.arrive(0.02)
    assert call(world, busy_s=0.5) == (20, 480)
    assert (world.clock.by_kernel, world.clock.received, world.clock.held_back) == (True, 5, False)


def test_the_latency_of_several_round_trips_is_their_sum(world):
    world.clock.begin(10)
    for took_s in (0.01, 0.03):
        world.arrive(took_s)
        world.busy_until = world.now + 0.1
        world.socket.send(b"request")
        world.socket.recv()
    assert world.clock.end() == pytest.approx((40, 160), abs=0.01)


def test_a_reply_without_a_timestamp_is_timed_until_it_is_read(world):
    world.arrive(0.02, stamped_s=-world.now)
    assert (call(world, busy_s=0.5), world.clock.by_kernel) == ((500, 0), False)


@pytest.mark.parametrize("step_s", [-3600, -0.01, 0.01, 3600])
def test_a_step_of_the_wall_clock_falls_back_on_the_timer(world, step_s):
    world.on_wait.append(lambda: setattr(world, "wall_offset_s", 1e6 + step_s))
    world.arrive(0.1, stamped_s=0.1 + step_s)
    assert (call(world), world.clock.by_kernel) == ((100, 0), False)


def test_a_silent_server_expires_the_call_at_its_deadline(world):
    with pytest.raises(Expired):
        call(world, timeout_s=3)
    assert world.now == pytest.approx(103)


@pytest.mark.parametrize(("arrives_s", "overdue"), [(0.9, False), (1.1, True)])
def test_a_reply_is_late_by_its_arrival_and_not_by_when_it_is_read(world, arrives_s, overdue):
    world.arrive(arrives_s)
    call(world, timeout_s=1, busy_s=5)
    assert world.clock.overdue == overdue


def test_calls_that_are_answered_in_time_share_one_timer(world):
    for _ in range(50):
        world.arrive(0.01)
        call(world)
    assert world.alarms == [10]


def test_a_message_that_arrived_before_the_request_is_not_its_answer(world):
    for arrives_s, early in ((0.01, False), (-0.5, True)):
        world.arrive(arrives_s)
        world.clock.begin(10)
        world.socket.send(b"request")
        world.socket.recv()
        assert world.clock.answered_early() == early
        world.clock.end()


def test_a_stopped_user_waits_briefly_for_its_reply_but_not_while_it_is_idle(world):
    def stop():
        raise GreenletExit

    world.on_wait.append(stop)
    with pytest.raises(Expired):
        call(world, timeout_s=600)
    assert (world.now, world.clock.stopping) == (pytest.approx(100 + STOP_GRACE_S), True)
    world.on_wait.append(stop)
    world.clock.begin(600)
    with pytest.raises(GreenletExit):
        world.clock.sleep()


@pytest.mark.parametrize(("name", "value", "raised"), [("aborted", True, Aborted), ("until", lambda: True, Woken)])
def test_an_abort_or_a_condition_ends_a_wait(world, name, value, raised):
    world.on_wait.append(lambda: setattr(world.clock, name, value))
    world.clock.begin(600)
    with pytest.raises(raised):
        world.clock.sleep()
    assert world.now == 100


def test_tidying_up_is_not_latency_and_cannot_expire_the_call(world):
    world.arrive(0.02)
    world.clock.begin(10)
    world.socket.send(b"request")
    world.socket.recv()
    with world.clock.untimed(0.05):
        world.socket.recv()
    assert world.clock.end() == pytest.approx((20, 50), abs=0.01)
    assert (world.clock.overdue, world.clock.deadline) == (False, 110)


def test_a_wait_that_the_server_asked_for_is_latency_and_keeps_the_deadline(world):
    world.clock.begin(1)
    world.busy_until = world.now + 0.5
    world.clock.wait_for_server(0.2)
    assert world.clock.end() == pytest.approx((200, 300), abs=0.01)
    with pytest.raises(Expired):
        world.clock.wait_for_server(60)
    assert world.now == pytest.approx(101)


def test_a_reply_behind_a_lost_packet_is_timed_until_that_packet_came(world):
    world.out_of_order = 3
    world.arrive(0.2, stamped_s=0.001)
    assert (call(world, busy_s=1), world.clock.by_kernel) == ((200, 800), False)
    world.arrive(0.02)
    assert (call(world, busy_s=1), world.clock.by_kernel) == ((20, 980), True)


@pytest.mark.parametrize(
    ("filled", "busy_s", "last_byte_s", "held_back"),
    [
        pytest.param(0.9, 0.5, 0.505, True, id="the rest came only once we had read"),
        pytest.param(0.9, 0.5, 0.1, True, id="it came slowly enough to have waited for acknowledgements"),
        pytest.param(0.9, 0.5, 0.015, False, id="it had all come at once"),
        pytest.param(0.9, 0.012, 0.505, False, id="we read it almost at once"),
        pytest.param(0.2, 0.5, 0.505, False, id="the buffer had room, so the server was slow by itself"),
    ],
)
def test_a_large_reply_is_held_back_only_if_the_server_may_have_waited(world, filled, busy_s, last_byte_s, held_back):
    world.filled = filled
    world.arrive(0.01, bytes(READ_SIZE))
    world.arrive(last_byte_s)
    call(world, busy_s=busy_s, reads=2)
    assert world.clock.held_back == held_back


def test_silence_is_the_longest_time_between_a_request_pings_and_the_reply(world):
    world.clock.begin(600)
    world.socket.send(b"request")
    for after_s in (20, 45):
        world.arrive(after_s)
        world.socket.recv()
        world.clock.heard_from_server()
    world.arrive(5)
    world.socket.recv()
    assert (world.clock.end()[0], world.clock.silence_s) == pytest.approx((70_000, 45))


def start_pinging(world):
    world.socket.pinger = pings.Pinger(world.socket.send_control, 20, 15)
    world.clock.begin(600)
    return world.socket.pinger


def test_pings_keep_their_interval_until_a_pong_is_missed(world):
    pinger = start_pinging(world)
    world.arrive(23, b"pong")
    world.socket.recv()
    pinger.receive_pong(b"an unrelated pong", world.now)
    assert pinger.due == pytest.approx(135)
    pinger.receive_pong(world.sent[0][1], world.now)
    with pytest.raises(EnvFailure) as failure:
        world.socket.recv()
    assert (failure.value.code, world.now) == ("pong_missed", pytest.approx(155))
    assert [at for at, _ in world.sent] == pytest.approx([120, 140])


def test_a_ping_that_is_due_waits_until_what_has_arrived_is_read(world):
    start_pinging(world)
    world.arrive(5, b"the server's ping")
    world.now += 30
    assert (world.socket.recv(), world.sent) == (b"the server's ping", [])


@pytest.mark.parametrize(("arrives_s", "missed"), [(34, False), (36, True)])
def test_a_pong_is_late_by_its_arrival_and_not_by_when_it_is_read(world, arrives_s, missed):
    pinger = start_pinging(world)
    world.on_wait += [lambda: setattr(world, "now", 200.0), lambda: setattr(world, "now", 120.0)]
    world.arrive(arrives_s, b"pong")
    world.socket.recv()
    if missed:
        with pytest.raises(EnvFailure):
            pinger.receive_pong(world.sent[0][1], world.clock.arrived_at())
    else:
        pinger.receive_pong(world.sent[0][1], world.clock.arrived_at())
        assert pinger.due == 140


def test_large_replies_are_parsed_one_at_a_time_with_other_work_in_between():
    happened = []

    def user(number):
        clock = CallClock()
        clock.begin(20)
        clock.stamp_ns, clock.aborted = 1, number == 1
        with contextlib.suppress(Aborted):
            clock.wait_to_parse()
            happened.append(f"parse {number}")
            gevent.spawn(happened.append, f"request {number}")
        clock.close()

    gevent.joinall([gevent.spawn(user, number) for number in range(4)], raise_error=True)
    assert happened[:5] == ["parse 0", "request 0", "parse 2", "request 2", "parse 3"]


@pytest.mark.parametrize(("timeout_s", "pings", "overdue"), [(0, 3, False), (0, 2000, True), (600, 2000, False)])
def test_a_backlog_of_pings_does_not_extend_the_deadline(timeout_s, pings, overdue):
    clock = CallClock()
    clock.begin(timeout_s, in_call=True)
    for _ in range(pings):
        clock.heard_from_server()
    assert clock.overdue is overdue
