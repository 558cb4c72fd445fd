"""Build the C++ kernels on first use."""


def kernels_available() -> bool:
    return False


def start_build() -> None:
    pass


def forget_packed(address: int) -> None:
    pass
