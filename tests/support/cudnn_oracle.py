"""The sizes that cuDNN's older interface gives, asked of a library directly.

The real library is given a blank handle, since none can be made without a GPU. It writes its sizes,
and only then reports that there is no device. That is not documented, so ask it in a process apart.
"""

import ctypes
import importlib.util
from pathlib import Path

FLOAT, DOUBLE, HALF = 0, 1, 2
RELU, TANH, LSTM, GRU = range(4)
HANDLE = ctypes.create_string_buffer(2**16)


def real_library():
    [folder] = importlib.util.find_spec("nvidia.cudnn").submodule_search_locations
    return ctypes.CDLL(str(Path(folder, "lib", "libcudnn.so.9")))


def _descriptor(library, kind):
    made = ctypes.c_void_p()
    assert getattr(library, f"cudnnCreate{kind}Descriptor")(ctypes.byref(made)) == 0
    return made


def rnn_sizes(
    library, cell, inputs, hidden, layers, lengths, *,
    projection=0, bidirectional=0, dtype=FLOAT, dropout=0.0, training=1, packed=False,
):  # fmt: skip
    """The workspace and the reserve, for descriptors that are set up as torch's are."""
    rnn, data, drop = (_descriptor(library, kind) for kind in ("RNN", "RNNData", "Dropout"))
    nothing, batch = ctypes.c_size_t(0), len(lengths)
    statuses = (
        library.cudnnSetDropoutDescriptor(
            drop, HANDLE, ctypes.c_float(dropout), None, nothing, nothing
        ),
        library.cudnnSetRNNDescriptor_v8(
            rnn, 0, cell, 2, bidirectional, 0, dtype, int(dtype == DOUBLE), 0,
            inputs, hidden, projection or hidden, layers, drop, int(not packed),
        ),
        library.cudnnSetRNNDataDescriptor(
            data, dtype, int(packed), lengths[0], batch, inputs,
            (ctypes.c_int * batch)(*lengths), None,
        ),
    )  # fmt: skip
    assert statuses == (0, 0, 0)
    workspace, reserve = ctypes.c_size_t(), ctypes.c_size_t()
    library.cudnnGetRNNTempSpaceSizes(
        HANDLE, rnn, training, data, ctypes.byref(workspace), ctypes.byref(reserve)
    )
    return workspace.value, reserve.value
