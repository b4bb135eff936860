#include <tensordict/core/io/json.h>
#include <tensordict/core/io/python.h>
#include <tensordict/core/io/text_json.h>
#include <tensordict/core/storage/walk.h>

namespace tensordict::detail {
namespace {

constexpr int kPythonLayoutVersion = 1;
constexpr std::string_view kPythonLayout = "Python's layout";

/// Python's safetensors files have one value for the whole batch, so texts that differ become a list.
std::string one_value(const at::Tensor& texts, std::string_view owner) {
  const std::vector<std::string> strings = read_texts(texts);
  if (strings.empty()) return dump_json("");
  return std::ranges::count(strings, strings[0]) == std::ssize(strings) ? dump_json(strings[0])
                                                                        : dump_texts(texts, owner);
}

std::string describe_level(Context& context, const PlainStorage& level, const std::map<Key, std::string>& names) {
  ObjectWriter keys;
  for (const auto& [name, value] : level.entries()) {
    if (value.is_texts() && names.contains(context.key(name))) {
      keys.add(name, {{"tensor", names.at(context.key(name))}, {"unbatched", true}});
    } else if (value.is_texts()) {
      keys.add_text(name, R"({"non_tensor":)" + one_value(Access::tensor(value), context.at(name)) + "}");
    } else if (value.is_leaf()) {
      keys.add(name, {{"tensor", names.at(context.key(name))}});
    } else {
      const Context::Descent descent(context, name);
      keys.add_text(name, R"({"td":)" + describe_level(context, *plain_child(value), names) + "}");
    }
  }
  ObjectWriter description;
  description.add("batch_size", level.batch().vec());
  description.add("names", write_dim_names(level.dim_names()));
  description.add_text("keys", keys.text());
  return description.text();
}

struct LayoutReader {
  TensorDict read(const Json& level, const std::string& prefix) {
    const Shape batch =
        json_shape(json_member(level, "batch_size", Json::value_t::array, kPythonLayout), kPythonLayout);
    const Json& keys = json_member(level, "keys", Json::value_t::object, kPythonLayout);
    std::vector<Item> items;
    for (const std::string& name : layout.order(keys)) {
      const std::optional<Value> value = read_entry(keys[name], prefix + name, batch);
      if (value && !name.empty()) {
        items.push_back({name, *value});
      } else {
        skipped.push_back(prefix + name);
      }
    }
    return make_level(std::move(items), batch, read_dim_names(level, "names", batch));
  }

  std::optional<Value> read_entry(const Json& entry, const std::string& key, at::IntArrayRef batch) {
    if (entry.contains("non_tensor")) {
      if (!entry["non_tensor"].is_string()) return std::nullopt;
      return *parse_texts(entry["non_tensor"], batch);
    }
    if (entry.contains("td")) return read(entry["td"], key + ".");
    const auto found =
        unused.extract(json_member(entry, "tensor", Json::value_t::string, quote(key)).get<std::string>());
    if (!found) fail<IoError>(kPythonLayout, " has ", quote(key), ", but its tensor is missing");
    // Python keeps such a tensor out of every operation on the batch.
    if (entry.value("unbatched", Json(false)) == true) return std::nullopt;
    return found.mapped();
  }

  const PythonJson& layout;
  std::map<std::string, at::Tensor>& unused;
  std::vector<std::string>& skipped;
};

}  // namespace

std::string write_python_layout(const TensorDict& td, const std::map<Key, std::string>& names) {
  Context context("save");
  ObjectWriter layout;
  layout.add("version", kPythonLayoutVersion);
  layout.add_text("root", describe_level(context, *as_plain_or_snapshot(td), names));
  return layout.text();
}

TensorDict read_python_layout(std::string_view text, std::map<std::string, at::Tensor> tensors,
                              std::vector<std::string>& skipped) {
  const PythonJson layout(text);
  if (const Json version = layout.value().value("version", Json()); version != kPythonLayoutVersion) {
    fail<IoError>("the file has Python's format version ", version.dump(), ", and this release reads version ",
                  kPythonLayoutVersion);
  }
  const Json& root = json_member(layout.value(), "root", Json::value_t::object, kPythonLayout);
  TensorDict td = LayoutReader{layout, tensors, skipped}.read(root, "");
  if (!tensors.empty()) fail<IoError>(kPythonLayout, " leaves out the tensor ", quote(tensors.begin()->first));
  return td;
}

}  // namespace tensordict::detail
