import subprocess
import sys

import pytest
from support.manual import ROOT


@pytest.mark.slow
def test_every_public_member_does_as_litert_does_or_the_docs_say_why_not():
    result = subprocess.run([sys.executable, ROOT / "tools/litert_members.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
