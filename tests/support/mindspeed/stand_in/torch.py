"""The two things that autotune's worker hook takes from torch."""

import numpy as np
import toy

Tensor = np.ndarray
tensor = np.array
npu = toy.Device()
