"""Fills in a chat template, in a process of its own: Jinja's sandbox bounds neither time nor memory.

It reads one line of JSON that sets it up, then one for each prompt, and answers each of those with a line. It imports
nothing of nnkiln, so that it starts quickly.
"""

import faulthandler
import json
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn


def _refuse(message: object) -> NoReturn:
    raise ValueError(message)


def _to_json(value: object, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})  # Jinja's own escapes for HTML


def _serve(source: str, path: list[str], seconds: float, memory_bytes: int) -> None:
    sys.path[:] = path
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    with suppress(ImportError, ValueError, OSError):  # Windows has no such limit, and a lower one may be in force
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = _to_json
    jinja.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
    template = None
    for line in sys.stdin:
        variables, room = json.loads(line)
        faulthandler.dump_traceback_later(seconds, exit=True)  # its thread needs nothing of Python
        try:
            template, parts = template or jinja.from_string(source), []
            for part in template.generate(variables):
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
