"""All that touches BasicSR's training and testing."""

from ..plugin import require_basicsr

require_basicsr()
