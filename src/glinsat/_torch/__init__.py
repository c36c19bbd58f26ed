"""All that imports torch. Importing torch, before or after glinsat, runs `registration`."""

from glinsat._extras import import_extra

import_extra("torch", "This part of glinsat", "torch")
