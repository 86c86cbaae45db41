"""The base of the environments that keep their state in a sandbox."""

from .env import Env
from .faults import EnvError
from .sandboxes import CHILD_TIMEOUT_S, OpenSandbox, Sandbox
from .validation import Json
from .worker import Worker

NOT_RUNNING = "Sub-environment is not running. Call reset first."


class SandboxedEnv(Env):
    def __init__(self, worker: Worker, stateless: bool, open_sandbox: OpenSandbox) -> None:
        super().__init__(worker, stateless)
        self._open_sandbox = open_sandbox
        self._sandbox: Sandbox | None = None
        self._closed = False

    async def set_up(self) -> None:
        """Count a reset and open the sandbox. One that is open keeps its state. Raises EnvError or Disconnect."""
        await self.worker.begin_reset()
        try:
            if not self._sandbox:
                await self._start()
        except TimeoutError:
            raise EnvError(f"the sandbox did not start within {CHILD_TIMEOUT_S} s") from None
        self.begin_episode()

    def restart_silently(self) -> None:
        self._stop()
        self.begin_episode()

    def close(self) -> None:
        self._closed = True
        self._stop()
        super().close()

    async def _run_in_sandbox(self, name: str, arguments: Json, start: bool) -> tuple[int, str]:
        """Call ``Sandbox.run``. With ``start``, open the sandbox if it is not open. Raises EnvError or TimeoutError."""
        if start and not self._sandbox:
            await self._start()
        if not self._sandbox:
            raise EnvError(NOT_RUNNING)
        return await self._sandbox.run(name, arguments)

    async def _start(self) -> None:
        sandbox = await self._open_sandbox()
        # Over HTTP, another request may have started or closed this session in the meantime.
        if self._sandbox or self._closed:
            sandbox.close()
        else:
            self._sandbox = sandbox

    def _stop(self) -> None:
        if self._sandbox:
            self._sandbox.close()
            self._sandbox = None
