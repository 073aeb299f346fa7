"""Tracks memory over a timeline's stages, so that an edit to one costs only a logarithm."""


class Profile:
    """A segment tree over stages, each with a net change in memory and a rise above its start."""

    def __init__(self, stages: int) -> None:
        self._leaves = 1 << max(stages - 1, 1).bit_length()
        self._net = [0] * (2 * self._leaves)
        self._rise = [0] * (2 * self._leaves)

    def update(self, stages: dict[int, tuple[int, int]]) -> None:
        net, rise = self._net, self._rise
        for stage, summary in stages.items():
            net[self._leaves + stage], rise[self._leaves + stage] = summary
        level = {(self._leaves + stage) >> 1 for stage in stages}
        while level:
            for node in level:
                left = 2 * node
                net[node] = net[left] + net[left + 1]
                through_right = net[left] + rise[left + 1]
                rise[node] = through_right if through_right > rise[left] else rise[left]
            level = {node >> 1 for node in level if node > 1}

    @property
    def peak(self) -> int:
        return self._rise[1]

    def last_above(self, limit: int, stages: int) -> tuple[int, int] | None:
        """Returns the last of the first `stages` stages to exceed `limit`, and its starting memory."""
        if self._rise[1] <= limit:
            return None
        node, before, first, width = 1, 0, 0, self._leaves
        while width > 1:
            node, width = 2 * node, width // 2
            right_exceeds = before + self._net[node] + self._rise[node + 1] > limit
            if right_exceeds and first + width < stages:
                node, before, first = node + 1, before + self._net[node], first + width
        return first, before
