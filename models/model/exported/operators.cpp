#include <tensordict/core/support/message.h>
#include <tensordict/models/model/exported/operators.h>

#include <ATen/ScalarOps.h>

#include <fnmatch.h>

#include <algorithm>
#include <map>

namespace tensordict::detail::pt2 {
namespace {

constexpr std::string_view kAten = "torch.ops.aten.";

/// Operators that begin with an underscore trust their callers, and these are known to check all the same.
constexpr std::array kCheckedInside{"__*__",
                                    "_adaptive_avg_pool?d",
                                    "_assert_async",
                                    "_cdist_forward",
                                    "_conj",
                                    "_is_all_true",
                                    "_is_any_true",
                                    "_fft_?2?",
                                    "_local_scalar_dense",
                                    "_log_softmax",
                                    "_pdist_forward",
                                    "_prelu_kernel",
                                    "_safe_softmax",
                                    "_sample_dirichlet",
                                    "_pad_circular",
                                    "_pad_enum",
                                    "_euclidean_dist",
                                    "_fused_rms_norm",
                                    "_scaled_dot_product_attention_math",
                                    "_shape_as_tensor",
                                    "_softmax",
                                    "_standard_gamma",
                                    "_to_copy",
                                    "_trilinear",
                                    "_unique2",
                                    "_upsample_*",
                                    "_weight_norm",
                                    "_embedding_bag",
                                    "_linalg_det",
                                    "_linalg_eigh",
                                    "_linalg_slogdet",
                                    "_linalg_svd",
                                    "_linalg_solve_ex",
                                    "_linalg_check_errors"};

/// Public ones that do not: parts of other operators, other layouts' own, and those that take positions on trust.
constexpr std::array kUnchecked{"*backward*",
                                "*sparse*",
                                "*nested*",
                                "*quantized*",
                                "quantize_*",
                                "*qparams*",
                                "*mkldnn*",
                                "cudnn_*",
                                "miopen_*",
                                "fbgemm_*",
                                "thnn_*",
                                "slow_conv*",
                                "*_overrideable",
                                "batch_norm_*",
                                "*_forward",
                                "set",
                                "set_",
                                "set_data",
                                "resize*",
                                "segment_reduce",
                                "fractional_max_pool*",
                                "ctc_loss",
                                "*ldl_solve",
                                "*lu_solve",
                                "fused_moving_avg*",
                                "native_channel_shuffle",
                                "rrelu_with_noise*",
                                "native_norm",
                                "record_stream",
                                "pin_memory",
                                "from_blob"};

template <std::size_t kCount>
bool is_among(const std::string& name, const std::array<const char*, kCount>& patterns) {
  return std::ranges::any_of(patterns, [&](const char* pattern) { return fnmatch(pattern, name.c_str(), 0) == 0; });
}

std::optional<c10::OperatorHandle> find_aten(const std::string& name, const std::string& overload) {
  return c10::Dispatcher::singleton().findSchema({"aten::" + name, overload == "default" ? "" : overload});
}

/// An operator that gives the same, and checks its arguments or can be recorded. A view becomes a `reshape`, since
/// strides here may differ from the exporter's.
std::optional<Operator> find_substitute(const std::string& name, const std::string& overload) {
  if (name.starts_with("_native_batch_norm_legit") || name == "native_batch_norm" ||
      name.starts_with("_batch_norm_with_update") || name == "_batch_norm_no_update") {
    return Operator{*find_aten("batch_norm", ""),
                    {{"running_mean", {}},
                     {"running_var", {}},
                     {"training", name.find("_with_") != std::string::npos},
                     {"cudnn_enabled", true}},
                    true};
  }
  if (name == "native_dropout") return Operator{*find_aten("dropout", ""), {}, true};
  static const std::map<std::string, std::pair<const char*, const char*>> kOthers{
      {"view.default", {"reshape", ""}},
      {"_unsafe_view.default", {"reshape", ""}},
      {"view_as.default", {"reshape_as", ""}},
      {"_unsafe_index.Tensor", {"index", "Tensor"}},
      {"lift_fresh_copy.default", {"clone", ""}},
      {"lift_fresh.default", {"clone", ""}},
      {"_unsafe_index_put.default", {"index_put", ""}}};
  for (const std::string logic : {"and", "or", "xor"}) {
    if (name != "__" + logic + "__" && name != "__i" + logic + "__") continue;
    if (const auto op = find_aten("bitwise_" + logic + (name[2] == 'i' ? "_" : ""), overload)) return Operator{*op};
  }
  const auto other = kOthers.find(name + "." + overload);
  if (other == kOthers.end()) return std::nullopt;
  return Operator{*find_aten(other->second.first, other->second.second)};
}

c10::IValue fit_type(c10::IValue value, const c10::Type& type, const c10::Argument& formal) {
  const bool is_whole = value.isInt() || value.isBool();
  switch (type.kind()) {
    case c10::TypeKind::OptionalType:
      return value.isNone() ? value : fit_type(std::move(value), *type.containedType(0), formal);
    case c10::TypeKind::TensorType:
      if (value.isScalar()) return at::native::wrapped_scalar_tensor(value.toScalar());
      if (value.isTensor()) return value;
      break;
    case c10::TypeKind::IntType:
      if (is_whole) return value.toScalar().toLong();
      break;
    case c10::TypeKind::FloatType:
      if (is_whole || value.isDouble()) return value.toScalar().toDouble();
      break;
    case c10::TypeKind::BoolType:
      if (is_whole) return value.toScalar().toLong() != 0;
      break;
    case c10::TypeKind::ListType: {
      const c10::TypePtr element = type.containedType(0);
      c10::impl::GenericList items(element);
      if (value.isTuple()) {
        for (const c10::IValue& part : value.toTupleRef().elements()) items.push_back(fit_type(part, *element, formal));
        return items;
      }
      if (!value.isScalar() || !formal.N()) break;
      items.resize(*formal.N(), fit_type(value, *element, formal));
      return items;
    }
    default:
      if (type.kind() == c10::TypeKind::NumberType ? value.isScalar()
          : type.kind() == c10::TypeKind::StringType
              ? value.isString()
              : type.kind() == c10::TypeKind::DeviceObjType && value.isDevice()) {
        return value;
      }
  }
  fail<TypeError>("the argument ", quote(formal.name()), " must be a ", formal.real_type()->repr_str(), ", not a ",
                  value.isTuple() ? "List" : value.tagKind());
}

void check_shape(const at::Tensor& tensor, at::IntArrayRef sizes, const char* name) {
  if (tensor.sizes() != sizes) fail<ShapeError>(name, " has the shape ", tensor.sizes(), ", and needs ", sizes);
}

/// For `lstm`, `gru`, `rnn_tanh` and `rnn_relu`, whose arguments are alike.
void check_recurrent(const torch::jit::Stack& arguments, int64_t gates) {
  const at::Tensor& input = arguments[0].toTensor();
  const std::vector<at::Tensor> states =
      arguments[1].isTensor() ? std::vector{arguments[1].toTensor()} : arguments[1].toTensorVector();
  const std::vector<at::Tensor> weights = arguments[2].toTensorVector();
  const int64_t layers = arguments[4].toInt(), ways = arguments[7].toBool() ? 2 : 1;
  if (input.dim() != 3 || states.empty() || layers < 1 || layers > std::ssize(weights)) {
    fail<ShapeError>("it needs an input of 3 dimensions, a state, and weights for each layer");
  }
  const int64_t rows = input.size(arguments[8].toBool() ? 0 : 1), out = states[0].size(2), cell = states.back().size(2);
  for (const at::Tensor& state : states) check_shape(state, {layers * ways, rows, state.size(2)}, "the state");
  std::size_t next = 0;
  const auto check_next = [&](at::IntArrayRef sizes) {
    check_shape(weights[std::min(next++, weights.size() - 1)], sizes, "a weight");
  };
  for (int64_t i = 0; i < layers * ways; ++i) {
    check_next({gates * cell, i < ways ? input.size(2) : out * ways});
    check_next({gates * cell, out});
    for (int biases = arguments[3].toBool() ? 2 : 0; biases > 0; --biases) check_next({gates * cell});
    if (out != cell) check_next({out, cell});
  }
  if (next != weights.size()) fail<ShapeError>("it has ", weights.size(), " weights, and needs ", next);
}

}  // namespace

Operator find_operator(const std::string& target) {
  const std::size_t dot = target.rfind('.');
  if (!target.starts_with(kAten) || dot < kAten.size()) {
    fail<IoError>("it calls ", target, ", which is not one of LibTorch's aten operators; run_decompositions() may ",
                  "replace it");
  }
  const std::string name = target.substr(kAten.size(), dot - kAten.size()), overload = target.substr(dot + 1);
  if (name == "from_file" || name == "save" || name == "_print") {
    fail<IoError>("it calls aten::", name, ", which touches files");
  }
  if (std::optional<Operator> substitute = find_substitute(name, overload)) return *substitute;
  std::optional<c10::OperatorHandle> op = find_aten(name, overload);
  if (!op) fail<IoError>("it calls aten::", name, ".", overload, ", which this LibTorch lacks");
  const bool is_inner = name.starts_with('_');
  if (is_inner ? !is_among(name, kCheckedInside) || name.find("backward") != std::string::npos
               : is_among(name, kUnchecked) || overload == "data") {
    fail<IoError>("it calls aten::", name, ".", overload, ", which could reach outside its tensors");
  }
  // Later nodes read the result, so the argument's shape need not change.
  if (op->hasTag(at::Tag::inplace_view)) op = find_aten(name.substr(0, name.size() - 1), overload);
  if (!op) fail<IoError>("it calls aten::", name, ", which changes a tensor's shape in place");
  return {*op};
}

bool is_annotation(const std::string& target) {
  return target == "torch.ops.aten._assert_tensor_metadata.default" ||
         target.starts_with("torch.ops.aten.sym_constrain_range") || target.starts_with("torch.ops.profiler.");
}

c10::OperatorHandle taking_number(const c10::OperatorHandle& op, std::size_t position) {
  const c10::FunctionSchema& schema = op.schema();
  if (schema.arguments()[position].type()->kind() != c10::TypeKind::TensorType ||
      !schema.overload_name().starts_with("Tensor")) {
    return op;
  }
  const auto twin =
      c10::Dispatcher::singleton().findSchema({schema.name(), "Scalar" + schema.overload_name().substr(6)});
  if (!twin || twin->schema().arguments().size() != schema.arguments().size()) return op;
  for (std::size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::Type& type = *twin->schema().arguments()[i].type();
    if (i == position ? type.kind() != c10::TypeKind::NumberType : type != *schema.arguments()[i].type()) return op;
  }
  return *twin;
}

c10::IValue fit(c10::IValue value, const c10::Argument& formal) {
  return fit_type(std::move(value), *formal.type(), formal);
}

void prepare_arguments(const c10::OperatorHandle& op, torch::jit::Stack& arguments) {
  const std::string& name = op.schema().name();
  if (op.schema().overload_name() == "input" && op.schema().argumentIndexWithName("bidirectional")) {
    check_recurrent(arguments, name == "aten::lstm" ? 4 : name == "aten::gru" ? 3 : 1);
  } else if (name == "aten::batch_norm") {
    // One value has no variance, and would leave NaN in the statistics.
    const at::Tensor& input = arguments[0].toTensor();
    if (arguments[3].isTensor() && input.numel() == input.size(1)) arguments[5] = false;
  } else if (name == "aten::_weight_norm" && arguments[2].toInt() != -1) {
    if (arguments[1].toTensor().numel() != arguments[0].toTensor().size(arguments[2].toInt())) {
      fail<ShapeError>("its lengths do not fit its directions");
    }
  } else if (name.starts_with("aten::_fft_")) {
    std::vector<int64_t> dims = arguments[1].toIntVector();
    std::ranges::sort(dims);
    if (dims.empty() || dims[0] < 0 || dims.back() >= arguments[0].toTensor().dim() ||
        std::ranges::adjacent_find(dims) != dims.end() ||
        (name == "aten::_fft_c2r" &&
         arguments[3].toInt() / 2 + 1 != arguments[0].toTensor().size(arguments[1].toIntVector().back()))) {
      fail<ShapeError>("its dimensions do not fit its input");
    }
  }
}

}  // namespace tensordict::detail::pt2
