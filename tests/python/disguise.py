import ctypes

DEVICE_TYPES = {"emulator": 1, "nvidia": 2, "amd": 10}
pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class OnDevice:
    """A NumPy array whose DLPack capsule names a device of that platform."""

    def __init__(self, array, platform, index=0):
        self.array, self.dl_device = array, (DEVICE_TYPES[platform], index)

    def __getattr__(self, name):
        return getattr(self.array, name)

    def __dlpack__(self):
        capsule = self.array.__dlpack__()
        (ctypes.c_int32 * 2).from_address(pointer_of(capsule, b"dltensor") + 8)[:] = self.dl_device
        return capsule
