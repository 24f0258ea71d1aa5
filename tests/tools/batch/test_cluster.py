import os
import sys
from types import ModuleType

from nnkiln.tools.batch import cluster


def test_a_local_ray_starts_without_the_server_that_asks_the_clouds(monkeypatch):
    """With a stand-in for Ray, which notes whether that server was started."""
    started = []

    class Node:
        def start_api_server(self, **_):
            started.append(True)

    modules = {name: ModuleType(name) for name in ("ray", "ray._private", "ray._private.node")}
    modules["ray._private.node"].Node = Node
    modules["ray"].init = lambda *_, **__: Node().start_api_server(include_dashboard=False)
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert cluster.connect(cluster.LOCAL, 1) is modules["ray"] and not started
    modules["ray"].init()
    assert started
