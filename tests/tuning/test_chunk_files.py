"""A chunk's files give every task its own tensors back, however they were stacked."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from distgp.formats.prompts import TaskRecord
from distgp.io.location import Location
from distgp.tuning.prompt_set import PROMPTS, TunedTask, chunk_folder, load_chunk, save_chunk

KINDS = st.tuples(st.sampled_from([(), (0,), (1,), (2,), (2, 3)]), st.sampled_from([torch.float32, torch.int16]))


@given(layouts=st.lists(st.dictionaries(st.sampled_from(["a", "a.b", "1,2.c"]), KINDS), min_size=1, max_size=12))
def test_every_task_gets_its_own_tensors_back(tmp_path_factory, layouts):
    folder, generator = Location.of(str(tmp_path_factory.mktemp("prompts"))), torch.manual_seed(0)
    prompts = [
        {name: torch.randint(999, shape, generator=generator).to(kind) for name, (shape, kind) in layout.items()}
        for layout in layouts
    ]
    tasks = [TunedTask(TaskRecord(name=n, classes=None, labelled=1), {PROMPTS: own}) for n, own in enumerate(prompts)]
    save_chunk(chunk_folder(folder, 0), tasks)
    for loaded, prompt in zip(load_chunk(folder, 0), prompts, strict=True):
        torch.testing.assert_close(loaded.tensors[PROMPTS], prompt, atol=0, rtol=0)
