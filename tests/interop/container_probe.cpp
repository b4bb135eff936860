// Does the operations of check_container.py to a tensordict. Each line of input is one, as a JSON list of its name and
// its arguments. Each line of output is the result, which the next operation starts from, or the error.

#include <tensordict/core/io.h>
#include <tensordict/core/ops.h>
#include <tensordict/core/support/dtype.h>

#include <ATen/ATen.h>
#include <nlohmann/json.hpp>

#include <iostream>

namespace {

using namespace tensordict;
using Json = nlohmann::json;
using Sizes = std::vector<int64_t>;
using Strings = std::vector<std::string>;

TensorDict read_level(const Json& level);

at::Tensor read_tensor(const Json& leaf) {
  std::vector<double> values;
  for (const Json& value : leaf["values"])
    values.push_back(value.is_string() ? std::stod(value.get<std::string>()) : value.get<double>());
  return at::tensor(values)
      .to(tensordict::detail::parse_dtype(leaf["dtype"].get<std::string>()).value())
      .view(leaf["shape"].get<Sizes>());
}

Value read_value(const Json& value) {
  if (value.contains("texts")) return Texts(value["texts"].get<Strings>(), value["shape"].get<Sizes>());
  return value.contains("batch") ? Value(read_level(value)) : read_tensor(value);
}

TensorDict read_level(const Json& level) {
  TensorDict td({}, level["batch"].get<Sizes>());
  td.set_names(level["names"]);
  for (const auto& [name, value] : level["entries"].items()) td.set(name, read_value(value));
  return td;
}

Json write_value(const Value& value) {
  if (value.is_texts()) return {{"texts", value.texts().strings()}, {"shape", value.texts().shape().value()}};
  if (value.is_tensor()) {
    const at::Tensor numbers = value.tensor().to(at::kDouble).contiguous();
    Json values = Json::array();
    for (const double number : std::span(numbers.const_data_ptr<double>(), numbers.numel())) {
      values.push_back(std::isfinite(number) ? Json(number) : Json(std::to_string(number)));
    }
    return {{"values", values},
            {"shape", numbers.sizes().vec()},
            {"dtype", tensordict::detail::dtype_name(value.tensor().scalar_type())}};
  }
  const TensorDict td = value.tensordict();
  Json entries = Json::object();
  for (const auto& [key, entry] : td.items()) entries[key[0]] = write_value(entry);
  return {{"batch", td.batch_size().vec()}, {"names", td.names()}, {"entries", entries}};
}

Key key_of(const Json& path) { return path.get<Strings>(); }

Keys keys_of(const Json& paths) {
  Keys keys;
  for (const Json& path : paths) keys.push_back(key_of(path));
  return keys;
}

std::vector<at::indexing::TensorIndex> index_of(const Json& parts) {
  std::vector<at::indexing::TensorIndex> index;
  for (const Json& part : parts) {
    if (part.is_null()) index.emplace_back(at::indexing::None);
    if (part.is_string()) index.emplace_back(at::indexing::Ellipsis);
    if (part.is_number()) index.emplace_back(part.get<int64_t>());
    if (part.is_array())
      index.emplace_back(at::indexing::Slice(part[0].get<int64_t>(), part[1].get<int64_t>(), part[2].get<int64_t>()));
    if (part.is_object()) index.emplace_back(read_tensor(part));
  }
  return index;
}

Broadcastable operand_of(const Json& value) {
  if (value.is_number_integer()) return value.get<int64_t>();
  if (value.is_number()) return value.get<double>();
  return value.contains("batch") ? Broadcastable(read_level(value)) : read_tensor(value);
}

TensorDict holding(const Value& value) { return {{{"held", value}}, {}}; }

std::optional<TensorDict> change_keys(const std::string& op, TensorDict td, const Json& a) {
  if (op == "set") return td.set(key_of(a[1]), read_value(a[2]));
  if (op == "set_") return td.set_(key_of(a[1]), read_value(a[2]));
  if (op == "set_default") return td.set_default(key_of(a[1]), read_tensor(a[2])), td;
  if (op == "erase") return td.erase(key_of(a[1]));
  if (op == "rename_key") return td.rename_key(key_of(a[1]), key_of(a[2]));
  if (op == "select") return td.select(keys_of(a[1]), a[2]);
  if (op == "exclude") return td.exclude(keys_of(a[1]));
  if (op == "update") return td.update(read_level(a[1]), keys_of(a[2]));
  if (op == "update_") return td.update_(read_level(a[1]));
  if (op == "flatten_keys") return td.flatten_keys("/");
  if (op == "unflatten_keys") return td.unflatten_keys("/");
  if (op == "set_names") return td.set_names(a[1]);
  return std::nullopt;
}

TensorDict last_piece(const std::vector<TensorDict>& pieces) {
  if (pieces.empty()) throw IndexError("there is no piece");
  return pieces.back();
}

std::optional<TensorDict> change_batch(const std::string& op, TensorDict td, const Json& a) {
  if (op == "index") return td.index(index_of(a[1]));
  if (op == "index_put_") return td.index_put_(index_of(a[1]), read_level(a[2]));
  if (op == "reshape") return td.reshape(a[1].get<Sizes>());
  if (op == "flatten") return td.flatten(a[1], a[2]);
  if (op == "unflatten") return td.unflatten(a[1], a[2].get<Sizes>());
  if (op == "permute") return td.permute(a[1].get<Sizes>());
  if (op == "transpose") return td.transpose(a[1], a[2]);
  if (op == "squeeze") return td.squeeze(a[1]);
  if (op == "unsqueeze") return td.unsqueeze(a[1]);
  if (op == "expand") return td.expand(a[1].get<Sizes>()).to_tensordict();
  if (op == "unbind") return last_piece(td.unbind(a[1]));
  if (op == "split") return last_piece(td.split(a[1].get<int64_t>(), a[2]));
  if (op == "chunk") return last_piece(td.chunk(a[1], a[2]));
  if (op == "gather") return td.gather(a[1], read_tensor(a[2]));
  if (op == "repeat_interleave") return td.repeat_interleave(read_tensor(a[1]), a[2].get<int64_t>());
  if (op == "masked_select") return td.masked_select(read_tensor(a[1]));
  if (op == "stack") return stack({td, read_level(a[1])}, a[2]);
  if (op == "lazy_stack") return lazy_stack({td, read_level(a[1])}, a[2]);
  if (op == "cat") return cat({td, read_level(a[1])}, a[2]);
  if (op == "pad") return pad(td, a[1].get<Sizes>());
  return std::nullopt;
}

std::optional<TensorDict> change_values(const std::string& op, TensorDict td, const Json& a) {
  if (op == "add") return td + operand_of(a[1]);
  if (op == "subtract") return td - operand_of(a[1]);
  if (op == "multiply") return td * operand_of(a[1]);
  if (op == "divide") return td / operand_of(a[1]);
  if (op == "add_") return td += operand_of(a[1]);
  if (op == "multiply_") return td *= operand_of(a[1]);
  if (op == "lerp_") return td.lerp_(read_level(a[1]), a[2].get<double>());
  if (op == "clamp") return td.clamp(operand_of(a[1]), operand_of(a[2]));
  if (op == "sum") return td.sum(a[1], a[2]);
  if (op == "mean") return td.mean(a[1], a[2]);
  if (op == "std") return td.std(a[1], true, a[2]);
  if (op == "amin") return td.amin(a[1], a[2]);
  if (op == "amax") return td.amax(a[1], a[2]);
  if (op == "where") return td.where(read_tensor(a[1]), read_level(a[2]));
  if (op == "masked_fill_") return td.masked_fill_(read_tensor(a[1]), a[2].get<int64_t>());
  if (op == "zeros_like") return zeros_like(td);
  if (op == "clone") return td.clone();
  if (op == "named_apply")
    return td.named_apply([](const Key& key, const at::Tensor& x) { return x * std::ssize(key); });
  return std::nullopt;
}

TensorDict perform(const TensorDict& td, const Json& a) {
  const std::string op = a[0];
  if (op == "start") return read_level(a[1]);
  if (op == "save") return save(td, a[1].get<std::string>()), td;
  if (op == "load") return load(a[1].get<std::string>()).clone();
  if (op == "get_padded") return holding(lazy_stack({read_level(a[1]), read_level(a[2])}).get_padded("x"));
  for (const auto family : {change_keys, change_batch, change_values}) {
    if (const std::optional<TensorDict> result = family(op, td, a)) return *result;
  }
  throw std::logic_error("there is no operation " + op);
}

}  // namespace

int main() try {
  TensorDict td({}, {});
  for (std::string line; std::getline(std::cin, line); std::cout.flush()) {
    try {
      td = perform(td, Json::parse(line));
      std::cout << write_value(td) << '\n';
    } catch (const Error& error) {
      std::cout << Json{{"error", error.what()}} << '\n';
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
