#pragma once

// All of core and nn, with the registry, the Transformer, search and the profiler.
// The narrower headers compile faster.

#include <tensordict/core/collate.h>
#include <tensordict/core/fields.h>
#include <tensordict/core/io.h>
#include <tensordict/core/numpy.h>
#include <tensordict/core/ops.h>
#include <tensordict/core/tensordict.h>
#include <tensordict/core/tree.h>
#include <tensordict/models/profile.h>
#include <tensordict/models/registry.h>
#include <tensordict/models/search.h>
#include <tensordict/models/transformer.h>
#include <tensordict/models/transformer/decode.h>
#include <tensordict/nn/accelerate.h>
#include <tensordict/nn/adamw.h>
#include <tensordict/nn/compile.h>
#include <tensordict/nn/distributions.h>
#include <tensordict/nn/ensemble.h>
#include <tensordict/nn/export_c.h>
#include <tensordict/nn/fold.h>
#include <tensordict/nn/linear.h>
#include <tensordict/nn/make_module.h>
#include <tensordict/nn/module.h>
#include <tensordict/nn/onnx.h>
#include <tensordict/nn/probabilistic.h>
#include <tensordict/nn/sequential.h>
#include <tensordict/nn/state.h>
#include <tensordict/nn/weights.h>
