"""A real kernel, and what it answers."""

import ast
import re
import uuid
from contextlib import contextmanager
from dataclasses import dataclass

import ipykernel
from jupyter_client.manager import start_new_kernel
from nbformat.v4 import output_from_msg

WIDGET = "application/vnd.jupyter.widget-view+json"
HAS_SUBSHELLS = ipykernel.version_info >= (7,)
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


class FrontEnd:
    """Sends cells and clicks without waiting for them, as a browser does."""

    def __init__(self, kernel):
        self.kernel, self.client = kernel, kernel.client
        self.comms, self.console = self.subshell(), self.subshell()
        self.seen = []

    def start(self, code, subshell=None):
        content = {"code": code, "silent": False, "stop_on_error": False}
        return self._send("execute_request", content, subshell)

    def finish(self, cell):
        """Gives the name of the cell's error, if any."""
        self._until(lambda message: _is_end(cell, message))
        own = (message for message in self.seen if message["parent_header"].get("msg_id") == cell)
        return next((one["content"]["ename"] for one in own if one["msg_type"] == "error"), None)

    def click(self, comm, request, subshell, **parameters):
        ticket = uuid.uuid4().hex
        self.tell(comm, {"id": ticket, "request": request, "parameters": parameters}, subshell)
        return ticket

    def tell(self, comm, content, subshell):
        data = {"method": "custom", "content": content}
        self._send("comm_msg", {"comm_id": comm, "data": data}, subshell)

    def heard(self, **wanted):
        """Waits for the widget's message with these fields."""
        return _custom(self._until(lambda message: wanted.items() <= _custom(message).items()))

    def subshell(self):
        """`None`, the main shell, in a kernel that has no others."""
        if not HAS_SUBSHELLS:
            return None
        return self.control("create_subshell_request")["subshell_id"]

    def control(self, kind, **content):
        self.client.control_channel.send(self.client.session.msg(kind, content))
        return self.client.get_control_msg(timeout=60)["content"]

    def _send(self, kind, content, subshell):
        message = self.client.session.msg(kind, content)
        if subshell:
            message["header"]["subshell_id"] = subshell
        self.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def _until(self, is_wanted):
        while not (found := [message for message in self.seen if is_wanted(message)]):
            self.seen.append(self.client.get_iopub_msg(timeout=60))
        return found[0]


def _custom(message):
    return message["content"].get("data", {}).get("content", {})


def _is_end(cell, message):
    is_idle = message["content"].get("execution_state") == "idle"
    return is_idle and message["parent_header"].get("msg_id") == cell


@contextmanager
def started_kernel():
    manager, client = start_new_kernel(startup_timeout=120)
    try:
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
