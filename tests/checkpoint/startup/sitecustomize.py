"""Python runs this module at the start of each training process, to save a third of its time.

The garbage collector would walk the millions of objects that PyTorch makes on import, over and
over, and again on the way out. A rank leaves in the usual way, since its process groups must close.
"""

import atexit
import gc
import os

gc.set_threshold(1_000_000)
if "RANK" not in os.environ:
    atexit.register(gc.freeze)
