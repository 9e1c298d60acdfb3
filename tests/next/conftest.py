"""What only vLLM 0.35 and later have. share.txt lists the other tests of `make test-next`."""

from tests.wemm.conftest import dense, published  # noqa: F401
