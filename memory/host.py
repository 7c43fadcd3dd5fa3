import torch


class Host:
    """The program that runs the pack, whose own models can be unloaded to make room. This one has none."""

    def reserve(self) -> int:
        """Bytes of the device's memory that the user has told the host to leave free."""
        return 0

    def holds(self, device: torch.device) -> int:
        """Bytes of that device's memory that the host could give up."""
        return 0

    def make_room(self, nbytes: int, device: torch.device) -> None:
        """Free that much, if it can."""

    def loaded(self, device: torch.device) -> None:
        """The pack now holds weights there."""
