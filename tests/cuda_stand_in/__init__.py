"""A strict model of CUDA, on which gpuload's real `CudaDevice` runs without a GPU.

Work is done at once on the CPU, but accounted for as if the GPU were very slow. So a missing wait is found whatever
the timing. The model knows nothing of the driver or of speed, and only those parts of torch that are written here.

    gpu.py         the state that all parts share, and what a test can set and ask
    streams.py     streams and events, which put work in order
    memory.py      allocations, which find races and early frees
    allocator.py   how much torch's caching allocator would reserve
    operations.py  torch's operators on tensors that count as being on the GPU
    tensors.py     moving tensors, and asking where they are
    torch_cuda.py  the functions of torch.cuda
    cupy.py        the part of CuPy that gpuload calls
    kernels.py     builds and runs the CUDA side of a kernel, with `runtime.cpp` checking each load and store
    switch.py      puts all of that in place, and takes it away again
    plugin.py      does so around each test that needs it
"""
