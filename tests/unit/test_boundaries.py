"""What importing a part may pull in, and text on its way into an override."""

import subprocess
import sys

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from verl_ext.overrides import quote


@pytest.mark.parametrize(
    ("modules", "forbidden"),
    [
        ("verl_ext.core.step, verl_ext.choices", "verl ray torch"),
        ("verl_ext.cli", "verl torch numpy pydantic"),
        ("verl_ext.plugin.entry", "verl torch"),
        ("verl_ext.plugin.driver.extension, verl_ext.plugin.checks.examine", "verl_ext.cpu"),
    ],
)
@pytest.mark.not_quick
def test_imports(modules, forbidden):
    program = f"import sys, {modules}; sys.exit(' '.join(sys.modules.keys() & set({forbidden.split()})) or None)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-500:]


@pytest.mark.parametrize("text", ["/a b/c,d=[e]", "it's", "a\\'b", "end\\", "${oc.env:HOME}", "é#"])
def test_a_quoted_path_stays_the_same_text(text):
    value = OverridesParser.create().parse_override(f"key={quote(text)}").value()
    assert OmegaConf.create({"key": value}).key == text
