"""Drive the step API from your own scheduler, with requests joining and leaving."""

import torch

import dsa_compile

PAGE, PADDED = 16, 32
model = dsa_compile.load_model("tiny", layers=1, dtype=torch.float32)
runner = dsa_compile.Runner(model, dsa_compile.allocate_caches(model, pages=6, page_size=PAGE))
runner.warm_up([PADDED])

arriving = {0: list(range(1, 21)), 2: [7, 8, 9], 5: list(range(50, 68))}  # step -> prompt
table, free_rows = torch.arange(4, dtype=torch.int32).view(2, 2), [0, 1]
running: dict[int, tuple[list[int], int, int]] = {}  # row -> (tokens, how many are cached, when to stop)

for step in range(10):
    if step in arriving:
        running[free_rows.pop()] = (list(arriving[step]), 0, len(arriving[step]) + 4)
    work = [(tokens[p], p, row) for row, (tokens, cached, _) in running.items() for p in range(cached, len(tokens))]
    ids, positions, requests = torch.tensor(work + [(0, 0, 0)] * (PADDED - len(work))).T
    slots = table[requests, positions // PAGE] * PAGE + positions % PAGE
    slots[len(work) :] = -1  # padding writes nothing
    logits = runner.step(ids, dsa_compile.Batch(positions, requests, slots, table))
    for row, index in {row: index for index, (_, _, row) in enumerate(work)}.items():
        tokens, _, stop = running[row]
        running[row] = ([*tokens, int(logits[index].argmax())], len(tokens), stop)
        if len(tokens) + 1 == stop:
            print(f"step {step}: finished with {running.pop(row)[0][-4:]}")
            free_rows.append(row)
