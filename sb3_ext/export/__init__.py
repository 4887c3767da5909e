"""Writing a model in a form that runs without torch.

Start with ``onnx_export.export``. It traces the torch module in ``predict_module``, which does all that the model's
deterministic ``predict`` does, and ``onnx_format`` then makes the graph fit for older runtimes. ``c_export``
compiles such a graph to C, and ``c_interface`` writes its header.
"""
