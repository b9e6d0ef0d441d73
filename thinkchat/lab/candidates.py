"""What `tune` tries."""

from collections.abc import Iterable

from thinkchat.prefill import Prefill, Preset
from thinkchat.settings import Sampling

_BUDGETS = 8, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 2048, 4096, 8192
_USUAL_BUDGETS = range(64, 2049)  # With no limit to go by.
_EXITS = (0.8, 1), (0.95, 1), (0.8, 2)  # The confidence, and the probes that must agree.
_WORDINGS = {
    "work in the answer": Prefill("I will do the working in my answer, in a few lines.", True),
    "bare steps": Prefill("Step 1:"),
    "one pass": Prefill("Okay, this is routine. I will work it out once, and not check it again."),
    "short notes": Prefill("Okay, I will think in short notes, a few words for each step.\n-"),
}


def candidates(library: Iterable[Preset], limit: int | None, worded: bool) -> tuple[Preset, ...]:
    """Budgets that suit the limit, early exits, the presets, and with `worded` wordings too.

    All get the same sampling, and no two do the same.
    """
    suitable = range(limit // 32, limit) if limit else _USUAL_BUDGETS
    found = [preset.replace(sampling=Sampling()) for preset in library if not preset.blanks]
    found += [Preset(budget=budget) for budget in _BUDGETS if budget in suitable]
    found += [
        Preset(f"sure at {sure:g}{' twice' * (agree > 1)}", exit_when_sure=sure, agree=agree)
        for sure, agree in _EXITS
    ]
    found += [Preset(name, prefill=prefill) for name, prefill in _WORDINGS.items() if worded]
    distinct, names = dict[Preset, Preset](), {"baseline"}
    for preset in found:
        effect = preset.replace(name="", description="")
        if preset.primes and effect not in distinct:
            while preset.label in names:
                preset = preset.replace(name=f"{preset.label}′")
            distinct[effect] = preset
            names.add(preset.label)
    return tuple(distinct.values())
