"""Fills in a chat template, in a process of its own: Jinja's sandbox bounds neither time nor memory.

It reads one line of JSON that sets it up, then one for each prompt, and answers each of those with a line. It imports
nothing of nnkiln, so that it starts quickly.
"""

import faulthandler
import json
import sys
import time
from contextlib import suppress
from itertools import islice
from typing import Any, NoReturn

_SAMPLE, _MOST_SAMPLED = "a sample of a message", 1000


def _refuse(message: object) -> NoReturn:
    raise ValueError(message)


def _to_json(value: object, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})  # Jinja's own escapes for HTML


def _in_parts(variables: dict[str, Any]) -> dict[str, Any]:
    messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in variables["messages"]]
    return variables | {"messages": messages}


def _wants_parts(template: Any, variables: dict[str, Any]) -> bool:
    """`transformers` gives a message as a text, and LiteRT-LM as a list of parts. A template may show only one."""

    def shows(given: dict[str, Any]) -> bool:
        with suppress(Exception):
            return any(_SAMPLE in part for part in islice(template.generate(given), _MOST_SAMPLED))
        return False

    sample = variables | {"messages": [{"role": "user", "content": _SAMPLE}]}
    return not shows(sample) and shows(_in_parts(sample))


def _serve(source: str, path: list[str], seconds: float, memory_bytes: int) -> None:
    sys.path[:] = path
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    with suppress(ImportError, ValueError, OSError):  # Windows has no such limit, and a lower one may be in force
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = _to_json
    jinja.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
    template, wants_parts = None, False
    for line in sys.stdin:
        variables, room = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)  # its thread needs nothing of Python
        try:
            if template is None:
                wants_parts = _wants_parts(template := jinja.from_string(source), variables)
            parts = []
            for part in template.generate(_in_parts(variables) if wants_parts else variables):
                if (room := room - len(part)) < 0:
                    _refuse("it writes more than the limit allows")
                parts.append(part)
            answer = {"text": "".join(parts)}
        except MemoryError:
            answer = {"problem": "it takes more memory than the limit allows"}
        except Exception as error:
            answer = {"problem": f"{error!s:.300}"}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve(*json.loads(sys.stdin.readline()))
