from torch.utils._python_dispatch import TorchDispatchMode


class OperatorLog(TorchDispatchMode):
    """Records the name of each operator that is not a view, and calls `after(name)` once it ran."""

    def __init__(self, after=None):
        super().__init__()
        self.names, self._after = [], after

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.names.append(func.overloadpacket.__name__)
            if self._after:
                self._after(self.names[-1])
        return result
