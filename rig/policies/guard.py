"""Runs a user's policy in a thread of its own, so that one which hangs can be left behind."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from rig.core.clock import now_s
from rig.core.errors import RigError
from rig.core.messages import Message
from rig.policies.history import Services


class OutOfTime(RigError):
    """The policy used up the attempt's time."""


class Guard:
    """It stands between a policy and its services. Model calls go back to the attempt's own
    thread, so that an engine's fault ends the attempt even if the policy would catch it."""

    def __init__(
        self, services: Services, seconds: float, told: tuple[type[Exception], ...]
    ) -> None:
        """`told` are the errors of a model call that are the policy's own business."""
        self.tokens, self.shorten, self.save = services.tokens, services.shorten, services.save
        self._services = services
        self._seconds = self._left_s = seconds
        self._told = told
        self._mail: SimpleQueue[tuple[Future[Any], Callable[[], str] | None]] = SimpleQueue()

    def ask(self, messages: list[Message], max_tokens: int) -> str:
        answer = Future[str]()
        self._mail.put((answer, partial(self._services.ask, messages, max_tokens)))
        return answer.result()

    def call(self, policy: Callable[[], Any]) -> Any:
        thread = threading.Thread(target=self._run, args=[policy], daemon=True)
        thread.start()
        try:
            while True:
                start_s = now_s()
                future, question = self._mail.get(timeout=max(0, self._left_s))
                self._left_s -= now_s() - start_s
                if question is None:
                    return future.result()
                self._answer(future, question)
        except BaseException as error:
            if thread.is_alive():  # this ends a loop at once, and a wait when it returns
                stop = ctypes.pythonapi.PyThreadState_SetAsyncExc
                stop(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
            if isinstance(error, Empty):
                raise OutOfTime(f"the policy took more than {self._seconds:g} s") from None
            raise

    def _answer(self, future: Future[str], question: Callable[[], str]) -> None:
        try:
            future.set_result(question())
        except self._told as error:
            future.set_exception(error)
        except BaseException:
            future.set_exception(SystemExit())
            raise

    def _run(self, policy: Callable[[], Any]) -> None:
        outcome = Future[Any]()
        try:
            outcome.set_result(policy())
        except BaseException as error:
            outcome.set_exception(error)
        self._mail.put((outcome, None))
