"""The real model that tests run, pulled by the product itself."""

from pathlib import Path

import pytest

from thinkchat.models.pull import pull

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pull_smollm2() -> Path:
    """Its home outlives the test run, so only the first run downloads."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("THINKCHAT_HOME", str(Path.home() / ".cache" / "thinkchat-tests"))
        return pull(SMOLLM2, "Q8_0", lambda progress: None)
