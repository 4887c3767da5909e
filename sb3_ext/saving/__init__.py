"""The file format, which docs/saving.md and CONTRIBUTING.md describe. Users call ``model.save`` and ``sb3_ext.load``.

Start with ``model_files``, which writes and opens a model's zip file. It rests on ``codec``, which turns values into
JSON and back, and on ``archive``, which writes zip files atomically and reads them within limits. ``buffer_files`` and
``network_files`` handle replay buffers and policies that are saved alone. ``unpickling`` reads SB3's pickles as data.

Any file may be a stranger's. So reading one runs none of its code, imports nothing, and takes RAM only in proportion
to the file's size, unless the caller passes ``allow_pickle=True``. Building a model is the job of ``sb3_ext.loading``.
"""

from sb3_ext.policies.base import LoadsAsData
from sb3_ext.saving.network_files import read_network

# The policies cannot import this package, because it imports them.
LoadsAsData.read_file = read_network
