#include <tensordict/core/support/message.h>
#include <tensordict/nn/onnx/site.h>

#include <ATen/ATen.h>

#include <algorithm>

namespace tensordict::detail::onnx {

void Site::refuse(std::string_view how) const {
  fail<Error>(call_->where, call_->op.operator_name(), " cannot be exported to ONNX", how.empty() ? "" : " ", how);
}

const Argument* Site::find(Place place) const {
  if (place.name != nullptr) return call_->find(place.name);
  return place.position < std::ssize(call_->arguments) ? &call_->arguments[place.position] : nullptr;
}

bool Site::has(Place place) const {
  const Argument* found = find(place);
  return found != nullptr && (found->kind != Argument::Kind::Literal || !found->literal.isNone());
}

const Argument& Site::argument(Place place) const {
  if (!has(place)) refuse(place.name != nullptr ? c10::str("without the argument ", quote(place.name)) : "");
  return *find(place);
}

bool Site::is_constant(Place place) const {
  const Argument& given = argument(place);
  return !given.is_symbolic() && std::ranges::all_of(given.values, [&](ValueId id) {
    return id == kNoValue || progress_->graph->is_constant[id];
  });
}

c10::IValue Site::example(Place place) const {
  return detail::bind(argument(place), progress_->tensors, progress_->sizes);
}

c10::IValue Site::fixed(Place place) const {
  if (!is_constant(place)) {
    refuse(c10::str("where ", place.name != nullptr ? quote(place.name) : "an argument", " depends on the input"));
  }
  return example(place);
}

Value Site::operator[](Place place) const {
  if (kind(place) != Argument::Kind::Tensor) refuse();
  return progress_->value(argument(place).values[0]);
}

Value Site::as(Place place, at::ScalarType dtype) const {
  if (kind(place) == Argument::Kind::Tensor) return (*this)[place].to(dtype);
  if (!is_constant(place)) return squeeze(sizes(place), {0}).to(dtype);
  const at::Scalar scalar = example(place).toScalar();
  return constant(at::scalar_tensor(scalar, scalar.type()).to(dtype));
}

Value Site::number(double value) const {
  return constant(at::scalar_tensor(value, at::kDouble).to(widened(result().scalar_type())));
}

Values Site::list(Place place) const {
  Values list;
  for (const ValueId id : argument(place).values) list.push_back(id == kNoValue ? Value() : progress_->value(id));
  return list;
}

std::vector<at::Tensor> Site::constants(Place place) const { return fixed(place).toTensorVector(); }

const std::vector<SymbolicInt>& Site::ints(Place place) const {
  if (kind(place) == Argument::Kind::Tensor) refuse("with a tensor in place of a size");
  return argument(place).ints;
}

Value Site::sizes(const std::vector<SymbolicInt>& ints) const {
  const auto vector = [&](const Axes& numbers) { return constant(at::tensor(at::IntArrayRef(numbers), at::kLong)); };
  Values parts;
  Axes plain;
  for (const SymbolicInt& size : ints) {
    if (size.symbols.empty()) {
      plain.push_back(size.at(progress_->sizes));
      continue;
    }
    if (!plain.empty()) parts.push_back(vector(std::exchange(plain, {})));
    Value product;
    for (const int index : size.symbols) {
      const Value& symbol = progress_->symbols[index];
      if (!symbol.defined()) refuse("with a batch size that no input has");
      product = product.defined() ? product * symbol : symbol;
    }
    parts.push_back(product * static_cast<double>(size.factor) + static_cast<double>(size.offset));
  }
  if (!plain.empty() || parts.empty()) parts.push_back(vector(plain));
  return concat(parts);
}

Axes Site::integers(Place place) const {
  if (!has(place)) return {};
  const c10::IValue given = fixed(place);
  return given.isInt() ? Axes{given.toInt()} : given.toIntVector();
}

int64_t Site::axis(Place place) const { return at::maybe_wrap_dim(integer(place), rank()); }

at::Tensor Site::applied_to(const at::Tensor& first) const {
  std::vector<c10::IValue> stack{first};
  for (int i = 1; i < std::ssize(call_->arguments); ++i) stack.push_back(has(i) ? fixed(i) : c10::IValue());
  call_->op.callBoxed(stack);
  return stack[0].toTensor();
}

void Table::add(Names names, Value (*translate)(const Site&)) {
  for (const std::string_view name : names) entries[name] = [=](const Site& site) { return Values{translate(site)}; };
}

void Table::add(Names names, Values (*translate)(const Site&)) {
  for (const std::string_view name : names) entries[name] = translate;
}

void Table::add_each(std::initializer_list<std::pair<const char*, const char*>> types,
                     Value (*translate)(const Site&, const char*)) {
  for (const auto& entry : types) {
    entries[entry.first] = [=](const Site& site) { return Values{translate(site, entry.second)}; };
  }
}

}  // namespace tensordict::detail::onnx
