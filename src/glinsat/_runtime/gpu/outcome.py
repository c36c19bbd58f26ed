"""How the host learns whether a launch solved every problem: from one flag in pinned memory."""

from typing import Any

from glinsat._runtime.gpu.kernels import Device

_FLAGS_PER_PAGE = 1024
_free_flags: dict[Device, list[tuple[Any, int]]] = {}  # each is an array of one element, and its address


class Outcome:
    """True if every problem is solved. Testing that waits for the stream, so combine several with `&` first.

    The flag of an outcome that nobody tests may be set late. Its next user then looks for failures, and finds none.
    """

    def __init__(self, device: Device, stream: int) -> None:
        self._device, self._stream, self._others = device, stream, True
        self._pool = _free_flags.setdefault(device, [])
        while True:
            try:
                self._flag, self.flag_address = self._pool.pop()
                break
            except IndexError:
                flags = device.allocate_flags(_FLAGS_PER_PAGE)
                self._pool += [(flags[k : k + 1], flags.ctypes.data + 4 * k) for k in range(len(flags))]
        self._flag[0] = 0

    def __and__(self, other: Any) -> Any:
        if other is False:
            return False
        self._others = other if self._others is True else self._others & other
        return self

    __rand__ = __and__

    def __bool__(self) -> bool:
        self._device.synchronize(self._stream)
        return self._read_flags()

    def _read_flags(self) -> bool:
        others: Any = self._others
        return not self._flag[0] and (others is True or others._read_flags())

    def __del__(self) -> None:
        self._pool.append((self._flag, self.flag_address))
