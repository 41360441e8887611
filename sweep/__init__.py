"""Every small architecture of transformers and every method of peft, against one process."""

import os

os.environ["HF_HUB_OFFLINE"] = "1"  # before either library is imported
