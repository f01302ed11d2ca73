"""The devices that run MIL programs: the Neural Engine and its emulator."""
