"""A real kernel, and what it answers."""

import ast
import re
from contextlib import contextmanager
from dataclasses import dataclass

from jupyter_client.manager import start_new_kernel
from nbformat.v4 import output_from_msg

WIDGET = "application/vnd.jupyter.widget-view+json"
OUTPUT_KINDS = ("stream", "display_data", "execute_result", "error")


def without_colours(text):
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


@dataclass
class Answer:
    reply: dict
    outputs: list

    def of_kind(self, kind):
        return [output for output in self.outputs if output.output_type == kind]

    def shown(self, mime):
        return [one.data[mime] for one in self.of_kind("display_data") if mime in one.data]

    @property
    def results(self):
        return [output.data["text/plain"] for output in self.of_kind("execute_result")]

    @property
    def printed(self):
        return "".join(output.text for output in self.of_kind("stream"))

    @property
    def tree(self):
        (static,) = [one for one in self.of_kind("display_data") if "text/html" in one.data]
        return static.data["text/plain"]

    @property
    def traceback(self):
        (error,) = self.of_kind("error")
        return without_colours("\n".join(error.traceback))


class Kernel:
    def __init__(self, manager, client):
        self.manager = manager
        self.client = client

    def run(self, code, *, error=None, interrupt_on=None):
        """Fails unless the cell raises `error`. Interrupts once `interrupt_on` is printed."""
        outputs = []

        def collect(message):
            if message["msg_type"] in OUTPUT_KINDS:
                outputs.append(output_from_msg(message))
            if interrupt_on and interrupt_on in message["content"].get("text", ""):
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(code, output_hook=collect, stop_on_error=False)
        answer = Answer(reply["content"], outputs)
        assert answer.reply.get("ename") == error, answer
        return answer

    def value(self, expression):
        """Evaluated without touching the history or `_`."""
        reply = self.client.execute_interactive(
            "", silent=True, user_expressions={"value": expression}, output_hook=lambda _: None
        )
        result = reply["content"]["user_expressions"]["value"]
        assert result["status"] == "ok", result
        return ast.literal_eval(result["data"]["text/plain"])


@contextmanager
def started_kernel():
    manager, client = start_new_kernel(startup_timeout=120)
    try:
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
