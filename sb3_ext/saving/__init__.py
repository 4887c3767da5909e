"""The file format, described in docs/saving.md. Private: use ``model.save`` and ``sb3_ext.load``."""

from sb3_ext.policies.base import LoadsAsData
from sb3_ext.saving.network_files import read_network

LoadsAsData.read_file = read_network
