import os

import pytest
import torch
from support import bean
from torch.testing import assert_close

from torchmpam import InputError
from torchmpam.geometry import remesh
from torchmpam.training.cache import Cache
from torchmpam.training.workers import workers


def test_cached_work_in_another_process_gives_its_result_or_its_error(tmp_path):
    surface = bean(2)
    with workers() as call:
        cache = Cache(tmp_path, call)
        assert call(os.getpid) != os.getpid()
        assert call(torch.get_num_threads) == 1
        assert_close(cache(remesh, surface, 100).vertices, remesh(surface, 100).vertices)
        with pytest.raises(InputError, match="closed"):
            cache(remesh, type(surface)(surface.vertices, surface.faces[1:]), 100)
