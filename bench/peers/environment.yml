# The Python peers: the same PyTorch version as the library's LibTorch, and the newest of the rest.
name: tensordict-cpp-peers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch=2.14.1=cpu*
  - numpy
  - cxx-compiler=2.0  # torch.compile builds its kernels with it
  - pip
  - pip:
      - tensordict
      - safetensors
      - transformers
      - mctx
      - pandas
      - tensorboard
      - stable-baselines3
      - gymnasium[mujoco]
      - box2d
      - pygame-ce
      - minatar
      - pettingzoo
      - mpe2
      - mujoco==3.12.0
      - onnx
      - onnxruntime
      - pytorch-tree-lstm==0.1.3
      - ziglang==0.15.2
      - wasmtime==51.0.0
