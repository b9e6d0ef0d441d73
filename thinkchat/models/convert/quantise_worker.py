"""The child process in which a conversion quantises. Arguments: source, target, quantisation."""

import ctypes
import os
import sys
import threading


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # The parent writes nothing: this returns when it is gone.
    os._exit(1)


def main(source: str, target: str, quant: str) -> int:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    import llama_cpp

    # Back to llama.cpp's own logger, whose line for each tensor the parent reads as progress.
    llama_cpp.llama_log_set(ctypes.cast(0, llama_cpp.llama_log_callback), ctypes.c_void_p())
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}")
    paths = os.fsencode(source), os.fsencode(target)
    return int(llama_cpp.llama_model_quantize(*paths, ctypes.pointer(parameters)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
