"""Which clips there are, slowly and obviously. A row is (its shard, its number there, its values)."""


def clips_of(rows, length, stride=1, within=None):
    """`rows` are those that the filters keep. A clip is a list of them."""
    runs = []
    for row in rows:
        last = runs[-1][-1] if runs else None
        if last and (last[0], last[1] + 1) == row[:2] and (within is None or last[2][within] == row[2][within]):
            runs[-1].append(row)
        else:
            runs.append([row])
    return [run[start : start + length] for run in runs for start in range(0, len(run) - length + 1, stride)]
